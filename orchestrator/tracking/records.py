"""What MLflow is told of a run: its name, times, tags, parameters and metrics."""

import json
import math
import re
import time
from dataclasses import dataclass
from typing import NamedTuple

from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.model.spec import Group, SweepSpec
from bisweep.orchestrator.store.ledger import TimedPoint
from bisweep.search_spaces.axes import Range, is_varied
from bisweep.search_spaces.method_space import short

LONGEST_NAME, LONGEST_VALUE = 250, 5000
_STATUSES = {"running": "RUNNING", "interrupted": "KILLED", "finished": "FINISHED", "pruned": "FINISHED"}


class Point(NamedTuple):
    key: str
    #: NaN rather than infinity, which MLflow would turn into a finite number.
    value: float
    timestamp: int
    step: int


@dataclass
class Record:
    name: str
    status: str
    #: In milliseconds. The duration is the time in training.
    start: int
    duration: int
    tags: dict[str, str]
    parameters: dict[str, str]
    #: In the order of their steps.
    metrics: list[Point]
    #: MLflow's id for the run, once it has one.
    run_id: str | None = None

    @property
    def end(self) -> int | None:
        return None if self.status == "RUNNING" else self.start + self.duration


def record_of(run: Run, spec: SweepSpec, points: list[TimedPoint], number: int, is_live: bool) -> Record:
    """The record of the ledger's run with this number. Unless `is_live`, training has been interrupted."""
    status = run.status if run.status != "unfinished" else "running" if is_live else "interrupted"
    start = points[0][1] if points else time.time_ns() // 1_000_000
    task = {f"task.{name}": value for name, value in spec.task_settings.items()}
    parameters = {**run.settings, **task, "method": run.method, "seed": run.seed}
    for name, value in run.settings.items():
        logarithm = logarithm_name(name, spec.groups.get(run.group))
        if logarithm and isinstance(value, int | float) and value > 0:
            parameters[logarithm] = round(math.log10(value), 3)
    return Record(
        _name(run, spec)[:LONGEST_NAME],
        _STATUSES.get(status, "FAILED"),
        start,
        round(1000 * run.seconds),
        _tags(run, spec, status, number),
        {name: str(value)[:LONGEST_VALUE] for name, value in parameters.items()},
        _metrics(run, points),
    )


def metric_name(name: str) -> str:
    """A name that MLflow accepts. It refuses a whole batch over one such as `acc@1`."""
    return re.sub(r"[^\w -]", "_", name)[:LONGEST_NAME]


def logarithm_name(setting: str, group: Group | None) -> str | None:
    """The parameter with a setting's logarithm, if it has one. MLflow's parallel coordinates are linear."""
    if setting.endswith("_lr"):
        return f"Log10_{setting}"  # sorts first, and MLflow's Compare page draws the first three
    axis = group and group.axes.get(setting)
    is_logarithmic = isinstance(axis, Range) and axis.log and isinstance(axis.low, float)
    return f"log10_{setting}" if is_logarithmic else None


def _name(run: Run, spec: SweepSpec) -> str:
    if run.scores_a_search:
        return f"{run.group} best of search {run.search}"
    if run.sees_test:
        return f"{run.group} {'winner' if run.role == 'final' else 'control'}, seed {run.seed}"
    group = spec.groups.get(run.group)
    varied = [name for name, axis in group.axes.items() if is_varied(axis)] if group else run.settings
    shown = [f"{name}={short(run.settings[name], 3)}" for name in varied if name in run.settings]
    return " ".join([run.group, *([f"seed {run.seed}"] if run.role == "confirm" else []), *shown])


def _tags(run: Run, spec: SweepSpec, status: str, number: int) -> dict[str, str]:
    tags = {
        "key": run.key,
        "task": spec.task,
        "method": run.method,
        "group": run.group,
        "role": run.role,
        "status": status,
        "winner": str(run.winner).lower(),
        "search": "none" if run.search is None else str(run.search),
        "stop_reason": run.stop_reason[:LONGEST_VALUE],
        "error": run.error[-LONGEST_VALUE:],
        "superseded": str(run.superseded).lower(),
        **run.provenance,
    }
    # From these, a damaged ledger is rebuilt.
    shortened = run.to_json() | {"details": {}, "optuna_attrs": {}, "error": run.error[-500:]}
    whole = json.dumps(shortened, separators=(",", ":"))
    if len(whole) <= LONGEST_VALUE:
        tags |= {"run": whole, "number": str(number)}
    return {f"bisweep.{name}": value for name, value in tags.items()}


def _metrics(run: Run, points: list[TimedPoint]) -> list[Point]:
    if points:  # the scores on test, and those of a retrained θ, are on no curve
        step, when, figures = points[-1]
        ends = run.metrics | {f"test_{name}": value for name, value in run.test.items()}
        points = [*points[:-1], (step, when, ends | figures)]
    return [
        Point(metric_name(name), math.nan if value is None else value, when, step)
        for step, when, figures in points
        for name, value in figures.items()
    ]
