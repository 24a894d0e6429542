"""What the methods that draw minibatches share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.method import Method
from bisweep.methods.core.objective import Objective, Point
from bisweep.methods.core.problem import Problem, Prox
from bisweep.methods.core.rowwise import PerRow, add_scaled, sub_scaled
from bisweep.methods.core.state import State
from bisweep.settings import setting


@dataclass(frozen=True)
class StochasticMethod(Method):
    """A method that sees f and g through minibatches, drawn from `state.generator()`."""

    batch_size: int = setting(
        64, "rows of g, and of f, in a batch; capped at all rows", at_least=1, search="log", span=10
    )

    def sgd(
        self,
        inner: Objective,
        v: Tensor,
        theta: Tensor,
        steps: int,
        generator: Generator,
        prox: Prox | None = None,
    ) -> Tensor:
        """θ after `steps` steps θ ← θ − a·g_θ, or of Adam, each on a new batch and followed by any `prox`."""
        name = self.optimizer_step().next_descent()
        for _ in range(steps):
            g = inner.sample(self.batch_size, generator).at(v, theta)
            theta = self.move_theta(theta, g.grad_theta, name=name)
            if prox:
                theta = prox(v, theta, self.inner_lr)
        return theta

    def footprint(self, sizes: Sizes) -> Footprint:
        return replace(super().footprint(sizes), rows=min(self.batch_size, sizes.inner_rows))

    @staticmethod
    def decay(state: State, power: float) -> float:
        """k^(−power), where the first step has k = 1."""
        return (state.step + 1) ** -power


@dataclass(frozen=True)
class DecayingMethod(StochasticMethod):
    """A method whose steps shrink as a power of their number."""

    decay_scale: float = setting(
        1.0, "a factor on the exponents of the decay; 0 keeps the steps constant", at_least=0, search=False
    )

    def scaled_decay(self, state: State, power: float) -> PerRow:
        return self.decay(state, power * self.decay_scale)

    @classmethod
    def stack(cls, configurations: Sequence[Self], like: Tensor) -> Self:
        pack = super().stack(configurations, like)
        if len({config.decay_scale for config in configurations}) == 1:
            # Left a number, the decay costs no tensor operation.
            object.__setattr__(pack, "decay_scale", configurations[0].decay_scale)
        return pack


def sampled(problem: Problem, size: int, generator: Generator) -> Problem:
    """f and g, each on one batch."""
    return Problem(problem.outer.sample(size, generator), problem.inner.sample(size, generator))


def storm(now: Tensor, before: Tensor, running: Tensor, forgotten: PerRow) -> Tensor:
    """Recursive momentum: `now` and `before` are one batch's estimates at this point and at the last."""
    return add_scaled(now, torch.as_tensor(1 - forgotten).clamp(min=0), running - before)


@dataclass(frozen=True)
class NeumannMethod(StochasticMethod):
    """A method that stands N(r) = h Σ_{j=0..K} (I − hH)^j r in for H⁻¹r."""

    solver_steps: int = setting(
        3, "Hessian products K in the Neumann series", at_least=1, search="log", span=10
    )
    neumann_lr: float = setting(0.1, "step size h of the Neumann series", above=0, search="log")

    def estimator(self, problem: Problem, size: int, generator: Generator) -> "Estimator":
        outer = problem.outer.sample(size, generator)
        inner, *hessians = (problem.inner.sample(size, generator) for _ in range(self.solver_steps + 1))
        return Estimator(outer, inner, hessians, self.neumann_lr)


@dataclass(frozen=True)
class Estimator:
    """E = (g_θ, f_v − J N(f_θ)) on fixed batches, so that it can be taken at two points.

    Each factor of the series has its own batch: the powers of one sampled H would be biased.
    """

    outer: Objective
    inner: Objective
    hessians: list[Objective]
    rate: PerRow

    def __call__(self, v: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        g = self.inner.at(v, theta)
        return g.grad_theta, self.hypergradient(v, theta, g)

    def hypergradient(self, v: Tensor, theta: Tensor, g: Point | None = None) -> Tensor:
        f, g = self.outer.at(v, theta), g or self.inner.at(v, theta)
        total = term = f.grad_theta
        for batch in self.hessians:
            point = g if batch is self.inner else batch.at(v, theta)
            term = sub_scaled(term, self.rate, point.hvp(term))
            total = total + term
        return f.grad_v - g.mixed(self.rate * total)


@dataclass(frozen=True)
class CutEstimator(Estimator):
    """E with one term of the series, picked at random: u = (K + 1)·h·(I − hH)^p f_θ, whose mean is N(f_θ)."""

    terms: int

    def hypergradient(self, v: Tensor, theta: Tensor, g: Point | None = None) -> Tensor:
        f, g = self.outer.at(v, theta), g or self.inner.at(v, theta)
        u = self.terms * self.rate * f.grad_theta
        for batch in self.hessians:
            u = sub_scaled(u, self.rate, batch.at(v, theta).hvp(u))
        return f.grad_v - g.mixed(u)

    @staticmethod
    def draw(problem: Problem, size: int, terms: int, rate: PerRow, generator: Generator) -> "CutEstimator":
        outer, cut = problem.outer.sample(size, generator), int(torch.randint(terms, (), generator=generator))
        *hessians, inner = (problem.inner.sample(size, generator) for _ in range(cut + 1))
        return CutEstimator(outer, inner, hessians, rate, terms)
