"""A task's `metrics`, as they are over a whole split."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from itertools import islice
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from bisweep.errors import ObjectiveError
from bisweep.tasks.base import Scores
from bisweep.tasks.modules import chunks
from bisweep.tasks.modules.batches import Request, requests
from bisweep.tasks.modules.calls import blaming, cloned, scalar, seeded, with_weight
from bisweep.tasks.modules.chunks import Means
from bisweep.tasks.modules.graph import Chunk
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.modules.memory import Activations, measure

Modules = tuple[nn.Module, nn.Module]

_REMEDY = (
    "Return a mean over tokens or positive rows as (mean, count). For any other, return each row's output "
    "from `metrics`, and compute the score in `reduce_metrics`."
)


def score(learner: ModuleLearner, split: str, chunk_rows: int, most_chunks: int | None = None) -> Scores:
    """The scores on a split, which is taken whole where memory allows. Every step has the same keys.

    A preflight reads only `most_chunks` of a split that is taken in chunks. A diverged run scores NaN.
    """
    lost = learner.diverged()
    scores = _Scoring(_restored(learner, lost), split).scores(chunk_rows, most_chunks)
    return {name: figure.masked_fill(lost, torch.nan) for name, figure in scores.items()}


def _restored(learner: ModuleLearner, lost: Tensor) -> ModuleLearner:
    """The learner with its `lost` configurations back at the start, since a metric may refuse a NaN."""
    if not lost.any():
        return learner
    now = [learner.state.v, learner.state.theta, *learner.buffers]
    starts = [*learner.cache.networks.start(), *learner.cache.networks.moving.tensors]
    learner = copy(learner)
    v, theta, *learner.buffers = (x.index_put([lost], start) for x, start in zip(now, starts, strict=True))
    learner.state = learner.state.update(v=v, theta=theta)
    return learner


class _Scoring:
    def __init__(self, learner: ModuleLearner, split: str) -> None:
        self.learner, self.split = learner, split
        self.task, self.reader, self.facts = learner.task, learner.cache.reader, learner.cache.metrics
        self.label = self.task.label("metrics" if self.task.overrides("metrics") else "outer")

    def scores(self, chunk_rows: int, most_chunks: int | None) -> Scores:
        rows, facts = self.reader.rows(self.split), self.facts
        is_doubtful = rows > chunk_rows and not self.task.plain_means
        if is_doubtful and self._activations().of(rows) <= chunks.SPARE_BYTES:
            chunk_rows = rows
        is_doubtful &= rows > max(chunk_rows, self.task.chunk_rows)
        if is_doubtful and facts.needs_whole:
            chunks.check_size(self.label, rows, self._activations(), _REMEDY)
            chunk_rows, is_doubtful = rows, False
        wanted = list(islice(requests(self.split, rows, chunk_rows, self.learner.pack.seed, 0), most_chunks))
        found = self._of_chunks(wanted)
        if is_doubtful and not self._chunks_agree(wanted, found):
            facts.needs_whole = True
            return self.scores(chunk_rows, most_chunks)
        reduced = [self._reduced(wanted, means) for means in found]
        return {name: torch.stack([scores[name] for scores in reduced]) for name in reduced[0]}

    def _of_chunks(self, wanted: Sequence[Request]) -> list[list[Means]]:
        """The metrics of each configuration on each chunk."""
        learner, configs = self.learner, range(len(self.learner.pack.rows))
        found: list[list[Means]] = [[] for _ in configs]

        def add(config: int, batches: Iterable[tuple[Request, Any]]) -> None:
            with learner.modules(config) as modules:
                for request, batch in batches:
                    found[config].append(self._metrics(modules, Chunk(batch, len(request.rows), request.key)))

        # The pack shares each reading of a batch, unless that would refit θ for every batch.
        if self.task.overrides("refit"):
            for config in configs:
                add(config, learner.feed.stream(self.split, wanted))
        else:
            for read in learner.feed.stream(self.split, wanted):
                for config in configs:
                    add(config, [read])
        return found

    def _reduced(self, wanted: Sequence[Request], found: Sequence[Means]) -> Scores:
        """One configuration's scores, from its metrics of each chunk."""
        average = chunks.Average()
        for means in found:
            average.add(_scalars(means))
        joined = average.result()
        if not self.task.overrides("reduce_metrics"):
            return joined
        order = torch.cat([request.rows for request in wanted]).argsort()
        for name in found[0].keys() - joined.keys():
            entries = torch.cat([means[name][0] for means in found])
            joined[name] = entries[order] if len(entries) == len(order) else entries
        label = self.task.label("reduce_metrics")
        with blaming(label):
            scores = self.task.reduce_metrics(joined)
        return {name: self._figure(label, name, value) for name, value in _items(label, scores)}

    def _metrics(self, modules: Modules, chunk: Chunk) -> Means:
        task, label, device = self.task, self.label, self.learner.pack.device

        def call(with_autograd: bool) -> Any:
            with (
                blaming(f"{label}, on a batch of {self.split!r},"),
                seeded(chunk.key, device),
                task.autocast(device),
                torch.set_grad_enabled(with_autograd),
            ):
                return task.metrics(*modules, task.features(modules[0], cloned(chunk.batch)))

        try:
            found = call(self.facts.needs_autograd)
        except ObjectiveError:  # perhaps it takes a gradient
            found, self.facts.needs_autograd = call(with_autograd=True), True
        means: dict[str, tuple[Tensor, Tensor | int]] = {}
        for name, given in _items(label, found):
            value, weight = with_weight(f"{label}, for {name!r},", given)
            if task.overrides("reduce_metrics") and isinstance(value, Tensor) and value.dim():
                means[name] = value.detach(), chunk.rows
            else:
                figure = self._figure(label, name, value)
                means[name] = figure, chunk.rows if weight is None else weight.to(figure)
        return means

    def _figure(self, label: str, name: str, value: Any) -> Tensor:
        like = self.learner.state.theta
        value = like.new_tensor(value) if isinstance(value, Real) else value
        return scalar(f"{label}, for {name!r},", value).detach().to(like)

    def _activations(self) -> Activations:
        def run(batch: Any, rows: int) -> None:
            with suppress(ObjectiveError):  # a metric may fail on so few rows, once the modules have run
                self._metrics(modules, Chunk(batch, rows, key=0))

        if self.facts.activations is None:
            with self.learner.modules(0) as modules, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.facts.activations = measure(run, self.reader, self.split, self.learner.cache.networks)
        return self.facts.activations

    def _chunks_agree(self, wanted: Sequence[Request], found: Sequence[Sequence[Means]]) -> bool:
        """Whether chunks leave the metrics as they are, on a few rows and on those where they differ most.

        A metric that is the same on all chunks, as a recall may be early on, shows nothing yet.
        """
        most = max(2, self._activations().most_rows(chunks.SPARE_BYTES))
        for name in sorted(_scalars(found[0][0]).keys() - self.facts.plain):
            values = torch.stack([torch.stack([means[name][0] for means in config]) for config in found])
            ranges = (values.amax(dim=1) - values.amin(dim=1)).nan_to_num(torch.inf)
            config = int(ranges.argmax())
            if self.facts.plain and not ranges[config]:
                continue
            ends = (wanted[int(index)].rows for index in (values[config].argmin(), values[config].argmax()))
            count = min(len(wanted[-1].rows), most // 2)
            mixed = Request(self.split, torch.stack([rows[:count] for rows in ends], dim=1).flatten(), key=0)
            few = self.reader.spread(self.split, min(most, chunks.FEW_ROWS))
            with self.learner.modules(config) as modules:
                if not (self._agree(modules, few, 2) and self._agree(modules, mixed, most)):
                    return False
            self.facts.plain |= {name} if ranges[config] else set()
        return True

    def _agree(self, modules: Modules, request: Request, chunk_rows: int) -> bool:
        def evaluate(chunk: Chunk) -> Means:
            return _scalars(self._metrics(modules, chunk))

        networks = self.learner.cache.networks
        return chunks.chunks_agree(evaluate, self.reader, networks, request, chunk_rows, counts_rows=True)


def _items(label: str, scores: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(scores, Mapping):
        raise ObjectiveError(f"{label} must return a dictionary of scores, not {type(scores).__name__}")
    return scores.items()


def _scalars(means: Means) -> Means:
    return {name: mean for name, mean in means.items() if not mean[0].dim()}
