"""Approximate implicit differentiation: D = f_v − J u, where u solves H u = f_θ.

With a prox, θ is instead the fixed point of prox(v, θ − αg_θ), and that map is differentiated (Bertrand et
al., 2020). A and B being the prox's Jacobians in θ and v, w = f_θ + (I − αH)A w and D = f_v + Bᵀw − αJ A w.
"""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from bisweep.methods.core.autograd import PullBack, vjp
from bisweep.methods.core.descending import DescendingMethod
from bisweep.methods.core.linear import conjugate_gradients
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.objective import Point
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import PerRow, sub_scaled
from bisweep.methods.core.state import State
from bisweep.settings import setting


@dataclass(frozen=True)
class ProximalStep:
    """The derivative in θ of prox(v, θ − αg_θ), transposed."""

    g: Point
    rate: PerRow
    through_prox: PullBack

    def masked(self, w: Tensor) -> Tensor:
        """A w. For the Lasso, A keeps the entries on the support."""
        return self.through_prox(w)[1]

    def __call__(self, w: Tensor) -> Tensor:
        u = self.masked(w)
        return sub_scaled(u, self.rate, self.g.hvp(u))


@dataclass(frozen=True)
class Aid(DescendingMethod):
    solver_steps: int = setting(10, "steps of the linear solver", at_least=1, search="log", span=10)

    def step(self, problem: Problem, state: State) -> State:
        theta = self.descend(problem.inner, state.v, state.theta, prox=problem.prox)
        f, g = problem.outer.at(state.v, theta), problem.inner.at(state.v, theta)
        if prox := problem.prox:
            rate = self.solver_rate()
            landing = sub_scaled(theta, rate, g.grad_theta)
            _, through_prox = vjp(lambda v, y: prox(v, y, rate), state.v, landing)
            of_v, u = through_prox(self.solve_fixed_point(ProximalStep(g, rate, through_prox), f.grad_theta))
            direction = f.grad_v + of_v - g.mixed(rate * u)
        else:
            direction = f.grad_v - g.mixed(self.solve_linear(g, f.grad_theta))
        return self.move_v(problem, state.update(theta=theta), direction)

    def solver_rate(self) -> PerRow:
        """α as it was set. A schedule must not shorten the solve, which starts from zero in every step."""
        return self.optimizer_step().unscheduled.inner_lr

    @abstractmethod
    def solve_linear(self, g: Point, target: Tensor) -> Tensor:
        """K steps from u = 0 towards H u = target."""

    @abstractmethod
    def solve_fixed_point(self, step: ProximalStep, target: Tensor) -> Tensor:
        """K steps from w = 0 towards w = target + (I − αH)A w."""


@METHODS.register("aid_cg")
@dataclass(frozen=True)
class AidConjugateGradient(Aid):
    """Implicit differentiation by conjugate gradients (Grazzi, Franceschi, Pontil, Salzo, 2020)."""

    title = "AID-CG"

    def solve_linear(self, g: Point, target: Tensor) -> Tensor:
        return conjugate_gradients(g.hvp, target, self.solver_steps)

    def solve_fixed_point(self, step: ProximalStep, target: Tensor) -> Tensor:
        # Times A, the system is symmetric. That finds A w, and one plain step finds the rest of w.
        w = conjugate_gradients(lambda w: step.masked(w - step(w)), step.masked(target), self.solver_steps)
        return target + step(w)


@METHODS.register("aid_fp")
@dataclass(frozen=True)
class AidFixedPoint(Aid):
    """Implicit differentiation by fixed-point iteration (Grazzi, Franceschi, Pontil, Salzo, 2020)."""

    title = "AID-FP"

    def solve_linear(self, g: Point, target: Tensor) -> Tensor:
        rate = self.solver_rate()
        u = rate * target  # the first step, from zero, needs no product
        for _ in range(self.solver_steps - 1):
            u = sub_scaled(u, rate, g.hvp(u) - target)
        return u

    def solve_fixed_point(self, step: ProximalStep, target: Tensor) -> Tensor:
        w = target
        for _ in range(self.solver_steps - 1):
            w = target + step(w)
        return w
