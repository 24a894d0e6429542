"""`bisweep leaderboard`: `compare`'s sweep on each task, with the budget that its stored result had."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from bisweep.errors import UnknownName, UsageError
from bisweep.log import note
from bisweep.orchestrator.analysis.comparison import Comparison
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.verdict import places
from bisweep.orchestrator.commands.archive import SUFFIX, pack, spec_of, unpack
from bisweep.orchestrator.commands.sweep import Sweep, quiet_libraries
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.model.run import digest
from bisweep.orchestrator.model.spec import FORMAT, SweepSpec
from bisweep.orchestrator.planning.plan import Plan, make_plan
from bisweep.orchestrator.planning.plugins import load_plugins
from bisweep.orchestrator.planning.preflight import Unsupported
from bisweep.orchestrator.planning.resume import stored_spec
from bisweep.orchestrator.report.writer import write_report
from bisweep.orchestrator.store.folder import COMPARISON, DEFAULT_PARENT, check_ours, locked, write_json
from bisweep.settings import Spec
from bisweep.tasks import TASKS

STORED = Path(__file__).parents[1] / "store" / "leaderboard"


def entries() -> dict[str, Path]:
    return dict(sorted((path.name.removesuffix(SUFFIX), path) for path in STORED.glob(f"*{SUFFIX}")))


def leaderboard(
    options: Options, names: Sequence[str] | None = None, scale: int = 1, run: bool = True
) -> dict[str, Any]:
    """Repeat the stored comparisons, or run only `options.methods` and report them beside the rest."""
    Spec("scale", int, None, bounds={"at_least": 1, "at_most": 100}).check(scale)
    if not run and (options.methods or scale > 1 or options.seeds is not None):
        raise UsageError("--stored runs nothing, so it takes no --methods, --scale or --seeds")
    if names is not None and not names:
        raise UsageError("--tasks names no task")
    if unknown := set(names or ()) - entries().keys():
        raise UnknownName("task of the leaderboard", min(unknown), entries())
    chosen = {name: path for name, path in entries().items() if name in (names or [name])}
    methods = options.methods or []
    out = Path(options.out or DEFAULT_PARENT / f"leaderboard-{digest([sorted(methods), scale, FORMAT])[:6]}")
    check_ours(out := out.expanduser().resolve(), COMPARISON)
    specs = {name: spec_of(path) for name, path in chosen.items()}
    beside = not run or (methods and scale == 1)

    with quiet_libraries():
        plans = {
            name: plan_like(specs[name], replace(options, out=out / name), scale) for name in chosen if run
        }
        sweeps = _checked(plans, may_skip=not names)
        rerun = {name: list(sweeps[name].plan.spaces) if run else [] for name in (sweeps if run else specs)}
        stored = [name for name in rerun if beside and specs[name].groups.keys() - {*rerun[name]}]
        with locked(out):
            parts = [*(f"stored/{name}" for name in stored), *sweeps]
            write_json(out / COMPARISON, {"format": FORMAT, "tasks": parts})
            for name in stored:
                unpack(chosen[name], out / "stored" / name, without=rerun[name])
            summaries = {}
            for name, sweep in sweeps.items():
                summaries[name] = sweep.run()
                pack(sweep.out, out / "results" / f"{name}{SUFFIX}")
            verdict, files = write_report([out], tracking_uri=options.tracking_uri)
            new = list(dict.fromkeys(chain(*rerun.values()))) if methods else []
            own = list(places(Comparison([Results(out / part) for part in parts]), new)) if new else []
    text = "\n".join([*own, verdict.text])
    return {"tasks": summaries, "ranking": verdict.ranking, "verdict": text, "report": str(files[0])}


def _checked(plans: Mapping[str, Plan], may_skip: bool) -> dict[str, Sweep]:
    """A sweep for each plan; if `may_skip`, only on the tasks where any of the methods can run."""
    sweeps = {}
    for name, plan in plans.items():
        try:
            sweeps[name] = Sweep.checked(plan, leave_out=True)
        except Unsupported as error:
            if not may_skip:
                raise
            note(str(error))
    if plans and not sweeps:
        raise UsageError("the methods can run on no task of the leaderboard")
    return sweeps


def plan_like(stored: SweepSpec, options: Options, scale: int = 1) -> Plan:
    """The plan of a stored comparison, for its own methods or for those of the options."""
    assert stored.budget and stored.trials
    load_plugins(options.plugins)
    usual = TASKS[stored.task]().values()
    asked = replace(
        options,
        methods=options.methods or list(stored.groups),
        settings={f"task.{key}": value for key, value in stored.task_settings.items() if value != usual[key]},
        cost=scale * stored.budget.amount,
        trials=scale * stored.trials,
        seeds=stored.seeds if options.seeds is None else options.seeds,
        # A newcomer's rivals are not in its sweep, so it is searched as often as any of them was.
        searches=max(group.searches for group in stored.groups.values()) if options.methods else None,
    )
    plan = make_plan(
        stored.task, asked, comparing=True, stored=(options.out and stored_spec(Path(options.out))) or stored
    )
    if not options.methods:
        plan.spec.looks = stored.looks
    plan.spec.retraining = stored.retraining
    return plan
