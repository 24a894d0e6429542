"""Inner steps that can be differentiated in reverse."""

from collections.abc import Iterable, Iterator, MutableSequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from bisweep.methods.core.objective import Objective, Point
from bisweep.methods.core.optimizers import Optimizer, Reverse, Slots
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import PerRow, sub_scaled


class Iterate(NamedTuple):
    """Where training stands after `steps` steps."""

    theta: Tensor
    slots: Slots
    steps: int = 0


class InnerStep(NamedTuple):
    """What the way back needs of one step."""

    number: int
    g: Point
    through_optimizer: Reverse


@dataclass(frozen=True)
class Unrolled:
    """Training at one v, by steps θ ← θ − rate · optimizer(g_θ)."""

    problem: Problem
    v: Tensor
    optimizer: Optimizer
    rate: PerRow

    def step(self, inner: Objective, iterate: Iterate, path: MutableSequence[InnerStep]) -> Iterate:
        """Take one step on `inner`, which is g or a batch of it, and add it to the `path`."""
        theta, slots, k = iterate
        g = inner.at(self.v, theta)
        direction, slots = self.optimizer.update(g.grad_theta, slots)
        path.append(InnerStep(k, g, self.optimizer.reverse(g.grad_theta, slots)))
        return Iterate(sub_scaled(theta, self.rate, direction), slots, k + 1)

    def hypergradient(self, theta: Tensor, steps: Iterable[InnerStep], first: int = 0) -> Tensor:
        """The total derivative of f(v, θ) in v, through the `steps` that led to θ, back to `first`."""
        f = self.problem.outer.at(self.v, theta)
        total, adjoint, of_slots, against = f.grad_v, f.grad_theta, Slots(), -self.rate
        for step in steps:
            of_gradient, of_slots = step.through_optimizer(against * adjoint, of_slots)
            total = total + step.g.mixed(of_gradient)
            if step.number > first:
                adjoint = adjoint + step.g.hvp(of_gradient)
        return total


def backwards(path: MutableSequence[InnerStep]) -> Iterator[InnerStep]:
    """The steps from the last to the first. The path lets go of each, which frees its graph."""
    while path:
        yield path.pop()
