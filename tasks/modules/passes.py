"""Chooses how a loss is computed: in chunks or whole, and by `vmap` over a pack or in a loop."""

import time
import warnings
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from bisweep.tasks.call_trace import Needs
from bisweep.tasks.modules import chunks
from bisweep.tasks.modules.graph import Chunk, Graph, Group, Loss
from bisweep.tasks.modules.memory import Activations, measure
from bisweep.torch_private import BatchNorm

#: `vmap` is not tried where the pack's activations would take more bytes than this.
MOST_STACKED_BYTES = 2**29
#: It must take at most this share of the loop's time, so that a near tie falls the same way each time.
MARGIN = 0.8

_REMEDY = (
    "Take smaller batches, by task.step_rows or batch_size. A mean over tokens or class weights can instead "
    "be returned as (mean, count), and `plain_means = True` lets BatchNorm use each chunk's own statistics."
)


class Passes:
    """What has been found out about one loss. Each thing is tried once, when it first matters."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        #: Whether `vmap` was the quicker, for each kind of call that has been timed.
        self.vectorises: dict[tuple[int, ...], bool] = {}

    def chunk_rows(self, rows: int) -> int:
        """How many of a batch's rows pass at once. Raises if that must be all, and they are too many."""
        task = self.loss.task
        if rows <= task.chunk_rows or task.plain_means or self._is_plain_mean:
            return task.chunk_rows
        label = f"{self.loss.label}, with its BatchNorm," if self._normalises else self.loss.label
        chunks.check_size(label, rows, self.activations, _REMEDY)
        return rows

    def groups(self, chunk: Chunk, at: Sequence[Tensor], needs: Needs) -> Sequence[Group]:
        """The configurations that pass together: all of them, or one at a time."""
        size = at[0].shape[0]
        if size == 1:
            return [0]
        kind = (size, chunk.rows.bit_length(), bool(needs.products))
        if kind not in self.vectorises:
            self.vectorises[kind] = self._vmap_wins(chunk, at, bool(needs.products))
        return [slice(None)] if self.vectorises[kind] else range(size)

    @cached_property
    def activations(self) -> Activations:
        """The memory of a gradient."""
        return self._measured(curved=False)

    @cached_property
    def curved_activations(self) -> Activations:
        """The memory of a second derivative. Its plain attention keeps more than the fused kind."""
        return self._measured(curved=True)

    def _measured(self, curved: bool) -> Activations:
        loss, at = self.loss, self._near_start()

        def run(batch: object, rows: int) -> None:
            _all_derivatives(loss, Chunk(batch, rows, 0), at, 0, at[1] if curved else None)

        return measure(run, loss.reader, loss.split, loss.networks)

    def _near_start(self) -> list[Tensor]:
        """A pack of one, moved off the start, where a layer of zeros would give every row the same loss."""
        networks = self.loss.networks
        v, theta = networks.start()
        shift = torch.rand(theta.shape, generator=torch.Generator().manual_seed(0)).to(theta) - 0.5
        return [tensor.detach()[None] for tensor in (v, theta + 0.02 * shift, *networks.moving.tensors)]

    @cached_property
    def _normalises(self) -> bool:
        """Whether a BatchNorm layer uses the statistics of its batch."""
        networks, training = self.loss.networks, self.loss.task.training_mode
        with networks.holding(networks.trainable.tensors, networks.moving.tensors, training):
            layers = (layer for layer in networks.both.modules() if isinstance(layer, BatchNorm))
            return any(layer.training or layer.running_mean is None for layer in layers)

    @cached_property
    def _is_plain_mean(self) -> bool:
        """Whether chunks give the whole's value and gradients, on a few rows and on as many as fit."""
        loss, at, chunk_rows = self.loss, self._near_start(), self.loss.task.chunk_rows
        if self._normalises:
            return False

        def evaluate(chunk: Chunk) -> chunks.Means:
            graph = Graph(loss, chunk, at, 0, Needs(grad_v=True, grad_theta=True))
            return {name: (x, graph.weight) for name, x in {"value": graph.value, **graph.gradients}.items()}

        most = max(2, min(chunks.MANY_ROWS, self.activations.most_rows(chunks.SPARE_BYTES)))
        trials = {min(most, chunks.FEW_ROWS): 2, most: chunk_rows}
        agree = partial(chunks.chunks_agree, evaluate, loss.reader, loss.networks)
        with loss.networks.without_dropout():
            return all(agree(loss.reader.spread(loss.split, rows), size) for rows, size in trials.items())

    def _vmap_wins(self, chunk: Chunk, at: Sequence[Tensor], curved: bool) -> bool:
        """Whether `vmap` is quicker than the loop and gives the same, so timing decides only rounding."""
        loss, size = self.loss, len(at[0])
        if loss.networks.v.rewritten or loss.networks.theta.rewritten:
            return False
        if size * self.activations.of(chunk.rows) > MOST_STACKED_BYTES:
            return False
        # Configurations that differ from each other and from the start, so that a mix-up would show.
        v, theta = (tensor.nan_to_num(0, 0, 0) for tensor in at[:2])
        u = torch.rand(theta.shape, generator=torch.Generator().manual_seed(0)).to(theta)
        at = [v, theta + 0.01 * u, *at[2:]]

        def timed(group: Group) -> tuple[float, list[Tensor]]:
            started = time.perf_counter()
            derivatives = _all_derivatives(loss, chunk.afresh(), at, group, u if curved else None)
            found = [x.cpu() for x in derivatives]
            return time.perf_counter() - started, found

        alone = [timed(config) for config in (0, size - 1, size // 2)]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                together = [timed(slice(None)) for _ in range(2)]
        except Exception:  # a branch on a value, an operation with no batching rule, or no memory
            return False
        tolerance = 1e-3 if loss.task.precision == "float32" else 5e-2
        for config, (_, expected) in zip((0, size - 1), alone, strict=False):
            for stacked, one in zip(together[0][1], expected, strict=True):
                if not (stacked[config] - one).double().norm() <= tolerance * one.double().norm() + 1e-7:
                    return False
        return min(seconds for seconds, _ in together) < MARGIN * size * min(seconds for seconds, _ in alone)


def _all_derivatives(
    loss: Loss, chunk: Chunk, at: Sequence[Tensor], group: Group, u: Tensor | None
) -> list[Tensor]:
    """The value, the gradients, the products with `u` if there is one, and the moved buffers."""
    names = {"hvp", "mixed"}
    graph = Graph(loss, chunk, at, group, Needs(True, True, [] if u is None else [names]))
    products = {} if u is None else graph.products(u[group], names, keep=False)
    return [graph.value, *graph.gradients.values(), *products.values(), *graph.moved]
