"""A task's `metrics`, averaged over a split."""

from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from bisweep.errors import ObjectiveError
from bisweep.tasks.base import Scores
from bisweep.tasks.modules.batches import Request, map_tensors, requests
from bisweep.tasks.modules.blame import blaming, scalar
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.modules.randomness import seeded


def score(learner: ModuleLearner, split: str, chunk_rows: int, chunks: int | None = None) -> Scores:
    """Over the whole split, or its first `chunks`. Every step is scored under the same keys."""
    task, rows = learner.task, learner.bench.reader.rows(split)
    wanted = list(islice(requests(split, rows, chunk_rows, learner.pack.seed, step=0), chunks))
    # The pack shares each reading of a batch, unless that would refit θ for every batch.
    configurations = range(len(learner.pack.rows))
    totals: list[Scores] = [{} for _ in configurations]

    def add(row: int, batches: Iterable[tuple[Request, Any]]) -> None:
        with learner.modules(row) as modules:
            for request, batch in batches:
                for name, mean in _metrics(learner, modules, request, batch).items():
                    totals[row][name] = totals[row].get(name, 0) + mean * (len(request.rows) / rows)

    if task.overrides("refit"):
        for row in configurations:
            add(row, learner.feed.each(split, wanted))
    else:
        for read in learner.feed.each(split, wanted):
            for row in configurations:
                add(row, [read])
    return {name: torch.stack([each[name] for each in totals]) for name in totals[0]}


def _metrics(
    learner: ModuleLearner, modules: tuple[nn.Module, nn.Module], request: Request, batch: Any
) -> Scores:
    task, device, like = learner.task, learner.pack.device, learner.state.theta
    label = task.label("metrics" if task.overrides("metrics") else "outer")
    with (
        blaming(f"{label}, on a batch of {request.split!r},"),
        seeded(request.key, device),
        task.autocast(device),
    ):
        found = task.metrics(*modules, task.features(modules[0], map_tensors(Tensor.clone, batch)))
    if not isinstance(found, Mapping):
        raise ObjectiveError(f"{label} must return a dictionary of batch means, not {type(found).__name__}")
    return {
        name: scalar(f"{label}, for {name!r},", like.new_tensor(mean) if isinstance(mean, Real) else mean)
        .detach()
        .to(like)
        for name, mean in found.items()
    }
