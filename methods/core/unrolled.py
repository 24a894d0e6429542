"""Inner steps that can be differentiated in reverse."""

from collections.abc import Iterable, Iterator, MutableSequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from bisweep.methods.core.autograd import PullBack, vjp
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
    #: To v, θ and the optimiser's direction. None for a plain step, whose derivative is known.
    through_move: PullBack | None


@dataclass(frozen=True)
class Unrolled:
    """Training at one v, by steps θ ← prox(θ − rate · rates(v, k) · optimizer(g_θ))."""

    problem: Problem
    v: Tensor
    optimizer: Optimizer
    rate: PerRow

    def begin(self, theta: Tensor) -> Iterate:
        """A fresh optimiser at the problem's `start`, or at this θ if it has none."""
        theta = theta if self.problem.start is None else self.problem.start(self.v)
        return Iterate(theta, self.optimizer.init(theta))

    def step(self, inner: Objective, iterate: Iterate, path: MutableSequence[InnerStep] | None) -> Iterate:
        """Take one step on `inner`, which is g or a batch of it. Add it to the `path`, if there is one."""
        theta, slots, k = iterate
        g = inner.at(self.v, theta)
        if path is not None:
            g.expect_products()
        direction, slots = self.optimizer.update(g.grad_theta, slots)
        if path is None or (self.problem.prox is None and self.problem.rates is None):
            theta, through_move = self._move(k, self.v, theta, direction), None
        else:
            theta, through_move = vjp(partial(self._move, k), self.v, theta, direction)
        if path is not None:
            path.append(InnerStep(k, g, self.optimizer.reverse(g.grad_theta, slots), through_move))
        return Iterate(theta, slots, k + 1)

    def hypergradient(self, theta: Tensor, steps: Iterable[InnerStep], first: int = 0) -> Tensor:
        """The total derivative of f(v, θ) in v, through the `steps` that led to θ, back to `first`."""
        f, start = self.problem.outer.at(self.v, theta), self.problem.start
        total, adjoint, of_slots, against = f.grad_v, f.grad_theta, Slots(), -self.rate
        for step in steps:
            if step.through_move:
                of_v, adjoint, of_direction = step.through_move(adjoint)
                total = total + of_v
            else:
                of_direction = against * adjoint
            of_gradient, of_slots = step.through_optimizer(of_direction, of_slots)
            total = total + step.g.mixed(of_gradient)
            if step.number > first or start:
                adjoint = adjoint + step.g.hvp(of_gradient)
        return total + vjp(start, self.v)[1](adjoint)[0] if start else total

    def _move(self, k: int, v: Tensor, theta: Tensor, direction: Tensor) -> Tensor:
        rate = self.rate if self.problem.rates is None else self.rate * self.problem.rates(v, k)
        theta = sub_scaled(theta, rate, direction)
        prox = self.problem.prox
        return theta if prox is None else prox(v, theta, rate * self.optimizer.gain(k))


def backwards(path: MutableSequence[InnerStep]) -> Iterator[InnerStep]:
    """The steps from the last to the first. The path lets go of each, which frees its graph."""
    while path:
        yield path.pop()
