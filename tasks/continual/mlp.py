"""The perceptron of Permuted MNIST."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from bisweep.methods import Point
from bisweep.tasks.continual.controller import Controller, activate, xavier
from bisweep.tasks.continual.mlp_point import MlpPoint, Pair
from bisweep.tasks.continual.network import Loss, Network
from bisweep.tasks.continual.products import linear


class NonzeroPixels(NamedTuple):
    """Where each row's entries start, then all entries' columns and values."""

    starts: Tensor
    columns: Tensor
    values: Tensor

    @staticmethod
    def of(dense: Tensor) -> "NonzeroPixels":
        counts = dense.count_nonzero(dim=1)
        return NonzeroPixels(counts.cumsum(0) - counts, dense.nonzero()[:, 1].contiguous(), dense[dense != 0])


class Mlp(Network):
    """Two hidden layers, both modulated, and one head for all tasks."""

    def __init__(self, features: int, classes: int, width: int, tasks: int, embedding: int | None) -> None:
        super().__init__(features, classes, Controller(tasks, embedding, 2, width) if embedding else None)
        self._shapes = [(width, features), (width, width), (classes, width)]
        self._sizes = [size for outputs, inputs in self._shapes for size in (outputs * inputs, outputs)]

    def initial_theta(self, generator: torch.Generator) -> Tensor:
        layers = [(xavier(*shape, generator).flatten(), torch.zeros(shape[0])) for shape in self._shapes]
        return torch.cat([part for layer in layers for part in layer])[None]

    def layers(self, theta: Tensor) -> list[Pair]:
        """Views of each layer's weight and bias."""
        parts = theta.view(-1).split_with_sizes(self._sizes)
        return [(parts[2 * i].view(shape), parts[2 * i + 1]) for i, shape in enumerate(self._shapes)]

    def modulations(self, v: Tensor, tasks: Tensor) -> Sequence[Pair | None]:
        """Each hidden layer's γ and β for these rows."""
        if self.controller is None:
            return [None, None]
        parts = self.controller.modulation(v).index_select(0, tasks).unbind(1)
        return [(parts[0], parts[1]), (parts[2], parts[3])]

    def logits(
        self, v: Tensor, theta: Tensor, inputs: Tensor, tasks: Tensor, statistics: Sequence[Tensor] = ()
    ) -> Tensor:
        first, *rest = self.layers(theta)
        return _finish(linear(inputs, *first), rest, self.modulations(v, tasks))

    def sparse_logits(
        self, v: Tensor, theta: Tensor, parts: Sequence[NonzeroPixels], order: Tensor, task: int
    ) -> Tensor:
        """`logits` of sparse rows, with their columns taken in `order`.

        Every task is scored after every task, which is mostly this first layer: so the weights are permuted
        rather than the rows, and zeros are skipped.
        """
        (weight, bias), *rest = self.layers(theta)
        columns = weight.T[order.argsort()].contiguous()
        modulations = self.modulations(v, torch.full((1,), task, device=v.device))
        logits = []
        for starts, indices, values in parts:
            h = embedding_bag(indices, columns, starts, mode="sum", per_sample_weights=values)
            logits.append(_finish(h.add_(bias), rest, modulations))
        return torch.cat(logits)

    def point(self, loss: Loss, v: Tensor, theta: Tensor) -> Point:
        return MlpPoint(self, loss, v, theta)


def _finish(h: Tensor, layers: Sequence[Pair], modulations: Sequence[Pair | None]) -> Tensor:
    """From the first layer's output to the logits."""
    for layer, modulation in zip(layers, modulations, strict=True):
        h = linear(activate(h, modulation), *layer)
    return h
