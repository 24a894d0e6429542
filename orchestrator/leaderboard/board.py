"""`bisweep leaderboard`: `compare`'s sweep on each task, with the budget that its stored result had."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bisweep.errors import UnknownName, UsageError
from bisweep.orchestrator.comparison import plans_of
from bisweep.orchestrator.driver import Sweep, quiet_libraries
from bisweep.orchestrator.leaderboard.archive import SUFFIX, outline_of, pack, unpack
from bisweep.orchestrator.planning.continuation import DEFAULT_PARENT
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.record.manifest import COMPARISON, FORMAT, check_ours, locked, write_json
from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import digest
from bisweep.orchestrator.report import write
from bisweep.orchestrator.report.data import contests
from bisweep.orchestrator.report.verdict import places, verdict
from bisweep.settings import Spec
from bisweep.tasks import TASKS

STORED = Path(__file__).with_name("results")


def entries() -> dict[str, Path]:
    return dict(sorted((path.name.removesuffix(SUFFIX), path) for path in STORED.glob(f"*{SUFFIX}")))


def leaderboard(
    options: Options, names: Sequence[str] | None = None, scale: int = 1, run: bool = True
) -> dict[str, Any]:
    """With `options.methods`, only those run, and the report sets them beside the stored ones."""
    Spec("scale", int, None, bounds={"at_least": 1, "at_most": 100}).check(scale)
    if not run and (options.methods or scale > 1 or options.seeds is not None):
        raise UsageError("--stored runs nothing, so it takes no --methods, --scale or --seeds")
    if names is not None and not names:
        raise UsageError("--tasks names no task")
    for name in sorted(set(names or ()) - entries().keys()):
        raise UnknownName("task of the leaderboard", name, entries())
    chosen = {name: path for name, path in entries().items() if name in (names or [name])}
    methods = options.methods or []
    out = Path(options.out or DEFAULT_PARENT / f"leaderboard-{digest([sorted(methods), scale])[:6]}")
    check_ours(out := out.expanduser().resolve(), COMPARISON)
    outlines = {name: outline_of(path) for name, path in chosen.items()}
    beside = not run or (methods and scale == 1)
    stored = [name for name, outline in outlines.items() if beside and outline.groups.keys() - {*methods}]

    with quiet_libraries():
        sweeps = {name: _checked(outlines[name], options, scale, out / name) for name in chosen if run}
        with locked(out):
            parts = [*(f"stored/{name}" for name in stored), *sweeps]
            write_json(out / COMPARISON, {"format": FORMAT, "tasks": parts})
            for name in stored:
                unpack(chosen[name], out / "stored" / name, without=methods)
            summaries = {}
            for name, sweep in sweeps.items():
                summaries[name] = sweep.run()
                pack(sweep.out, out / "results" / f"{name}{SUFFIX}")
            tasks = contests([Results(out / part) for part in parts])
            judged, report = verdict(tasks), write(out)[0]
    text = "\n".join([*places(tasks, methods), judged.text])
    return {"tasks": summaries, "ranking": judged.ranking, "verdict": text, "report": str(report)}


def _checked(stored: Outline, options: Options, scale: int, out: Path) -> Sweep:
    """The sweep that `compare` would run."""
    options = replace(_like(stored, options, scale), out=out)
    return Sweep.checked(plans_of(stored.task, options)[stored.task], options, leave_out=True)


def _like(stored: Outline, options: Options, scale: int) -> Options:
    assert stored.budget and stored.trials
    usual = TASKS[stored.task]().values()
    return replace(
        options,
        methods=options.methods or list(stored.groups),
        settings={f"task.{key}": value for key, value in stored.task_settings.items() if value != usual[key]},
        cost=scale * stored.budget.amount,
        trials=scale * stored.trials,
        seeds=stored.seeds if options.seeds is None else options.seeds,
    )
