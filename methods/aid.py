"""Approximate implicit differentiation: D = f_v − J u, where u solves H u = f_θ."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from bisweep.methods.core.method import METHODS, DescendingMethod
from bisweep.methods.core.objective import Point
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled, dot, ratio_or_zero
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
        u, residual, direction = torch.zeros_like(target), target, target
        size = direction_size = dot(residual, residual)
        eps = torch.finfo(size.dtype).eps
        solved, steepest = size * eps**2, torch.zeros_like(size)
        for _ in range(self.solver_steps):
            product = g.hvp(direction)
            curvature = dot(direction, product)
            steepest = steepest.maximum(ratio_or_zero(curvature.abs(), direction_size))
            # Where H is singular, rounding leaves a trace of curvature, and dividing by it would blow u up.
            flat = curvature.abs() <= eps * steepest * direction_size
            length = torch.where(flat, 0.0, size / curvature)
            u = add_scaled(u, length, direction)
            residual = add_scaled(residual, -length, product)
            previous, size = size, dot(residual, residual)
            # A row with no residual or no curvature has stopped: a zero direction holds its u.
            stopped, kept = flat | (size <= solved), size / previous
            direction = torch.where(stopped, 0.0, add_scaled(residual, kept, direction))
            direction_size = torch.where(stopped, 0.0, size + kept**2 * direction_size)
        return u


@METHODS.register("aid_fp")
@dataclass(frozen=True)
class AidFixedPoint(Aid):
    """Implicit differentiation by fixed-point iteration (Grazzi, Franceschi, Pontil, Salzo, 2020)."""

    title = "AID-FP"

    def solve_linear(self, g: Point, target: Tensor) -> Tensor:
        u = self.inner_lr * target  # the first step, from zero, needs no product
        for _ in range(self.solver_steps - 1):
            u = add_scaled(u, -self.inner_lr, g.hvp(u) - target)
        return u
