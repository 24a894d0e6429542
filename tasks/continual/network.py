"""A backbone θ and its controller v, both flat `[1, n]` tensors, and losses of them as objectives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bisweep.methods import Objective, Point
from bisweep.methods.core.autograd import AutogradPoint
from bisweep.tasks.continual.controller import Controller
from bisweep.tasks.continual.loss import Divergence
from bisweep.tasks.continual.rows import Rows


class Network(ABC):
    """A backbone θ that a controller v modulates. With no controller, v is empty."""

    def __init__(self, features: int, classes: int, controller: Controller | None) -> None:
        self.features = features
        self.classes = classes
        self.controller = controller

    @abstractmethod
    def initial_theta(self, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def logits(
        self, v: Tensor, theta: Tensor, inputs: Tensor, tasks: Tensor, statistics: Sequence[Tensor] = ()
    ) -> Tensor:
        """The logits. `tasks` has one entry a row, or one for all; `statistics` replace the batch's."""

    def statistics(self, v: Tensor, theta: Tensor, rows: Rows) -> list[Tensor]:
        """What batch normalisation measures on these rows, for use on others."""
        return []

    def point(self, loss: "Loss", v: Tensor, theta: Tensor) -> Point:
        def values(v: Tensor, theta: Tensor) -> Tensor:
            logits = self.logits(v, theta, loss.data.inputs, loss.data.tasks, loss.statistics)
            return loss.value(logits).reshape(1)

        return AutogradPoint(values, v, theta)

    def cross_entropy(self, rows: Rows, statistics: Sequence[Tensor] = ()) -> "Loss":
        """The mean over `rows`."""
        return Loss(self, rows, [Divergence(self.one_hot(rows.labels), 1 / rows.size)], statistics)

    def one_hot(self, labels: Tensor) -> Tensor:
        return torch.eye(self.classes, device=labels.device)[labels]


@dataclass
class Loss(Objective):
    """A sum of divergences on some rows. These are a minibatch already, so they are not subsampled."""

    network: Network
    data: Rows
    terms: Sequence[Divergence]
    statistics: Sequence[Tensor] = ()

    def __post_init__(self) -> None:
        self.rows = self.data.size

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return self.network.point(self, v, theta)

    def value(self, logits: Tensor) -> Tensor:
        return _total([term.value(logits) for term in self.terms])

    def gradient(self, logits: Tensor) -> Tensor:
        return _total([term.gradient(logits) for term in self.terms])

    def curvature(self, logits: Tensor, change: Tensor) -> Tensor:
        return _total([term.curvature(logits, change) for term in self.terms])


def _total(parts: Sequence[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
