"""What a preflight does with a task made of modules. Each mistake raises an error that names it."""

from itertools import islice
from typing import TYPE_CHECKING

from bisweep.errors import ObjectiveError, UsageError
from bisweep.methods import Objective
from bisweep.tasks.modules.batches import requests
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.modules.scoring import score
from bisweep.tasks.modules.workbench import PROBE_ROWS

if TYPE_CHECKING:
    from bisweep.tasks.base import Task

#: A split is tried in batches of so many rows, up to a number of rows or of bytes of activations.
BATCH_ROWS, MOST_ROWS, MOST_BYTES = 64, 2048, 2**26


def sample(learner: ModuleLearner, role: str) -> Objective:
    """A few rows of `inner` or `outer`: fewer where a row is dear, but enough for BatchNorm."""
    whole = getattr(learner.unmetered, role)
    layers = learner.bench.networks.both.modules()
    normalises = any(hasattr(each, "track_running_stats") for each in layers)
    rows, count = _batches(learner)
    is_dear = rows * count < BATCH_ROWS / 2
    rows = min(rows, 2 if is_dear and not normalises else PROBE_ROWS)
    return whole.batch(next(requests("", whole.rows, rows, 0, 0)).rows)


def try_batches(learner: ModuleLearner) -> None:
    (rows, count), v, theta = _batches(learner), learner.state.v, learner.state.theta
    for role in ("inner", "outer"):
        whole = getattr(learner.unmetered, role)
        for request in islice(requests("", whole.rows, rows, 0, 0), count):
            if not whole.batch(request.rows).at(v, theta).value.isfinite().all():
                raise ObjectiveError(
                    f"{learner.task.label(role)} is not finite at the start, "
                    f"on a batch of {whole.loss.split!r}. Look for NaN in its rows."
                )
    if not all(
        now[0].equal(start) for now, start in zip((v, theta), learner.bench.networks.start(), strict=True)
    ):
        raise ObjectiveError(f"{learner.task.label('inner')} or `outer` changes a parameter in place")
    if not learner.problem.project(v).isfinite().all():
        raise ObjectiveError(f"{learner.task.label('project')} makes v₀ infinite or NaN")


def try_scoring(task: "Task", learner: ModuleLearner) -> None:
    if type(task).validate.__module__.startswith("bisweep.tasks.modules."):
        names = [f"val2_{name}" for name in score(learner, "val2", *_batches(learner))]
    else:
        names = list(task.validate(learner))
    if task.criterion not in names:
        raise UsageError(
            f"{type(task).__name__} must give scores with {task.criterion!r} among them, not {names}"
        )


def _batches(learner: ModuleLearner) -> tuple[int, int]:
    """How many rows a batch has, and how many batches are tried."""
    affordable = min(MOST_ROWS, max(3, int(MOST_BYTES / max(learner.bench.bytes_per_row, 1))))
    rows = min(BATCH_ROWS, learner.task.chunk_rows, affordable)
    return rows, affordable // rows
