"""`bisweep leaderboard`: `compare` on each task, with the budget that its stored result had."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bisweep.errors import UnknownName, UsageError
from bisweep.orchestrator.comparison import compare, plans_of
from bisweep.orchestrator.leaderboard.archive import SUFFIX, outline_of, pack, unpack
from bisweep.orchestrator.planning.continuation import DEFAULT_PARENT
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.record.manifest import FORMAT, check_ours, locked, write_json
from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.report import judge, write
from bisweep.settings import Spec
from bisweep.tasks import TASKS

STORED = Path(__file__).with_name("results")
MARKER = "leaderboard.json"


def entries() -> dict[str, Path]:
    return dict(sorted((path.name.removesuffix(SUFFIX), path) for path in STORED.glob(f"*{SUFFIX}")))


def leaderboard(
    options: Options, names: Sequence[str] | None = None, scale: int = 1, run: bool = True
) -> dict[str, Any]:
    """With `options.methods`, only those run, and the report sets them beside the stored ones."""
    Spec("scale", int, None, bounds={"at_least": 1, "at_most": 100}).check(scale)
    if not run and (options.methods or scale > 1):
        raise UsageError("--stored runs nothing, so it takes neither --methods nor --scale")
    if names is not None and not names:
        raise UsageError("--tasks names no task")
    for name in sorted(set(names or ()) - entries().keys()):
        raise UnknownName("task of the leaderboard", name, entries())
    chosen = {name: path for name, path in entries().items() if name in (names or [name])}
    out = Path(options.out or DEFAULT_PARENT / f"leaderboard-x{scale}").expanduser().resolve()
    check_ours(out, MARKER)
    outlines = {name: outline_of(path) for name, path in chosen.items() if run}
    asked = {
        name: _like(outline, replace(options, out=out / name), scale) for name, outline in outlines.items()
    }
    for name, each in asked.items():
        plans_of(outlines[name].task, each)  # a mistake is found before any work

    with locked(out):
        write_json(out / MARKER, {"format": FORMAT})
        beside = not run or (options.methods and scale == 1)
        folders = [unpack(path, out / "stored" / name) for name, path in chosen.items() if beside]
        summaries = {}
        for name, each in asked.items():
            (summaries[name],) = compare(outlines[name].task, **vars(each))["tasks"].values()
            folders.append(Path(summaries[name]["out"]))
            pack(folders[-1], out / "results" / f"{name}{SUFFIX}")
        verdict = judge([Results(each) for each in folders])
        report = write(folders, out=out / "report")[0]
    return {"tasks": summaries, "ranking": verdict.ranking, "verdict": verdict.text, "report": str(report)}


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
