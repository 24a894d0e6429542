"""`finish`: takes the trials of a user's own Tune experiment as the search of a sweep."""

import json
from collections.abc import Sequence
from typing import Any

from ray import tune

from bisweep.errors import UsageError
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.commands.sweep import Sweep, quiet_libraries
from bisweep.orchestrator.commands.trainable import DESCRIPTION
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.options import Options, options_as_keywords
from bisweep.orchestrator.model.run import CurvePoint, Run, digest
from bisweep.orchestrator.planning.direction import criterion_of
from bisweep.orchestrator.planning.plan import DEFAULT_SEEDS, Plan, describe
from bisweep.orchestrator.planning.plugins import load_plugins
from bisweep.orchestrator.store.folder import SPEC
from bisweep.search_spaces import load_space
from bisweep.search_spaces.axes import Axis, Choices, Range
from bisweep.search_spaces.method_space import MethodSpace
from bisweep.tasks import TASKS

#: A trial's results in order, each as `trainable` described it.
History = list[dict[str, Any]]

_DECIDED = (
    "methods",
    "space",
    "settings",
    "steps",
    "cost",
    "seconds",
    "search",
    "searches",
    "score",
    "trials",
    "prune",
    "by",
    "sampler",
    "pruner",
)
#: A number with more values than this among the trials is shown as a range.
_MOST_CHOICES = 12


@options_as_keywords(Options)
def finish(grid: Any, options: Options) -> dict[str, Any]:
    """Select among the trials of `trainable`, run the winner's seeds and the controls, and score on test.

    The result is that of `sweep`, and so are the keywords, less those that describe a search.

    Args:
        grid: What `Tuner.fit` or `tune.run` returned.
    """
    for name in _DECIDED:
        if getattr(options, name):
            raise UsageError(f"finish takes no {name}: the Tune experiment has settled that")
    histories = _histories(grid)
    with quiet_libraries():
        trials = [_as_run(name, history) for name, history in histories.items()]
        runs = [run for run, _ in trials]
        plan = _plan([history[-1] for history in histories.values()], runs, options)
        plan.spec.lasting_warnings |= _warnings(plan, runs, [history[-1] for history in histories.values()])
        checked = Sweep.checked(plan)
        stored = _ends(Results(checked.out).trials) if (checked.out / SPEC).exists() else None
        if stored and stored != _ends(runs):
            raise UsageError(
                f"{checked.out} holds other trials, or these at an earlier step; name another out"
            )
        return checked.run(trials)


def _ends(runs: Sequence[Run]) -> set[tuple[str, str, int]]:
    return {(run.key, run.status, run.steps) for run in runs}


def _histories(grid: Any) -> dict[str, History]:
    if isinstance(grid, tune.ExperimentAnalysis):
        grid = tune.ResultGrid(grid)
    if not isinstance(grid, tune.ResultGrid):
        raise UsageError(f"finish needs what Tuner.fit or tune.run returned, not {type(grid).__name__}")
    histories = {}
    for result in (grid[index] for index in range(len(grid))):
        if result.metrics and DESCRIPTION in result.metrics:
            frame = result.metrics_dataframe
            earlier = list(frame[DESCRIPTION]) if frame is not None and DESCRIPTION in frame else []
            history = [json.loads(text) for text in (*earlier, result.metrics[DESCRIPTION])]
            if result.error:
                history[-1]["run"] |= {
                    "status": "failed",
                    "stop_reason": str(result.error).strip().splitlines()[-1],
                }
            histories[str(result.metrics["trial_id"])] = history
    if not histories:
        raise UsageError("no trial of this experiment has a result from bisweep's trainable")
    return histories


def _as_run(name: str, history: History) -> tuple[Run, list[CurvePoint]]:
    last = history[-1]["run"]
    run = Run(
        "search", last["method"], last["method"], last["settings"], last["seed"], proposal=last["settings"]
    )
    run.key = digest(name)  # two trials may have the same settings
    run.status, run.stop_reason = last["status"], last["stop_reason"]
    run.steps, run.metrics, run.oracle_calls = last["steps"], last["metrics"], last["oracle_calls"]
    run.error = run.stop_reason if run.status == "failed" else ""
    if run.status == "unfinished":
        run.status, run.stop_reason = (
            ("finished", "spent its budget") if history[-1]["ended"] else ("pruned", "stopped by Tune")
        )
    curve = {
        result["run"]["steps"]: result["run"]["metrics"]
        for result in history
        if result["run"]["steps"] <= run.steps
    }
    return run, sorted(curve.items())


def _plan(described: Sequence[dict[str, Any]], runs: Sequence[Run], options: Options) -> Plan:
    first = described[0]
    if any(result["task_settings"] != first["task_settings"] for result in described):
        raise UsageError("the trials differ in the task's settings, so their scores cannot be compared")
    load_plugins([*first["plugins"], *options.plugins])
    task, method = TASKS[first["task"]].create(first["task_settings"]), first["method"]
    axes = {name: _axis([run.settings[name] for run in runs]) for name in runs[0].settings}
    spaces, budget = (
        {method: MethodSpace(method, task.configure(method), axes)},
        Budget.parse(first["budget"]),
    )
    seeds = load_space(type(task), "paper").seeds or DEFAULT_SEEDS if options.seeds is None else options.seeds
    choices = {
        "space": "tune",
        "search": "tune",
        "trials": len(runs),
        "seeds": seeds,
        "controls": options.controls,
    }
    spec = describe(task, spaces, budget, criterion=criterion_of(type(task)), **choices)
    spec.groups[method].trials = len(runs)
    return Plan(spec, options, task, spaces, budget, request=digest(sorted(_ends(runs))))


def _axis(values: list[Any]) -> Axis:
    distinct = sorted(set(values))
    if len(distinct) <= _MOST_CHOICES or not isinstance(distinct[0], float):
        return Choices(tuple(distinct))
    return Range(distinct[0], distinct[-1], log=distinct[0] > 0 and distinct[-1] > 10 * distinct[0])


def _warnings(plan: Plan, runs: Sequence[Run], described: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Warnings of how Tune treated the winner. With no trial at the budget, the furthest have finished."""
    warnings = {}
    stopped = [run for run in runs if run.status == "pruned"]
    if stopped and not plan.spec.criterion.ranked(runs):
        furthest = max(run.steps for run in stopped)
        for run in stopped:
            run.status = "finished" if run.steps == furthest else run.status
        warnings["tune.short"] = f"no trial reached its budget, so the winner was chosen at step {furthest}"
    best = next(iter(plan.spec.criterion.ranked(runs)), None)
    if any(run is best and result["rescheduled"] for run, result in zip(runs, described, strict=True)):
        warnings["tune.rescheduled"] = (
            "the scheduler changed the winner's settings on the way. Its last settings were trained afresh, "
            "which need not repeat its validation score"
        )
    return warnings
