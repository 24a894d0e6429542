"""Approximate implicit differentiation: D = f_v − J u, where u solves H u = f_θ."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from bisweep.methods.core.descending import DescendingMethod
from bisweep.methods.core.linear import conjugate_gradients
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.objective import Point
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import sub_scaled
from bisweep.methods.core.state import State
from bisweep.settings import setting


@dataclass(frozen=True)
class Aid(DescendingMethod):
    solver_steps: int = setting(10, "steps of the linear solver", at_least=1, search="log", span=10)

    def step(self, problem: Problem, state: State) -> State:
        theta = self.descend(problem.inner, state.v, state.theta)
        f, g = problem.outer.at(state.v, theta), problem.inner.at(state.v, theta)
        u = self.solve_linear(g, f.grad_theta)
        return self.move_v(problem, state.update(theta=theta), f.grad_v - g.mixed(u))

    @abstractmethod
    def solve_linear(self, g: Point, target: Tensor) -> Tensor:
        """K steps from u = 0 towards H u = target."""


@METHODS.register("aid_cg")
@dataclass(frozen=True)
class AidConjugateGradient(Aid):
    """Implicit differentiation by conjugate gradients (Grazzi, Franceschi, Pontil, Salzo, 2020)."""

    title = "AID-CG"

    def solve_linear(self, g: Point, target: Tensor) -> Tensor:
        return conjugate_gradients(g.hvp, target, self.solver_steps)


@METHODS.register("aid_fp")
@dataclass(frozen=True)
class AidFixedPoint(Aid):
    """Implicit differentiation by fixed-point iteration (Grazzi, Franceschi, Pontil, Salzo, 2020)."""

    title = "AID-FP"

    def solve_linear(self, g: Point, target: Tensor) -> Tensor:
        # A schedule must not shorten the solve, which starts from zero in every step.
        rate = self.optimizer_step().unscheduled.inner_lr
        u = rate * target  # the first step, from zero, needs no product
        for _ in range(self.solver_steps - 1):
            u = sub_scaled(u, rate, g.hvp(u) - target)
        return u
