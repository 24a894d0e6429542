from dataclasses import dataclass

import torch

from bisweep.methods.core.method import METHODS, DescendingMethod
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled
from bisweep.methods.core.state import State


@METHODS.register("itd")
@dataclass(frozen=True)
class Itd(DescendingMethod):
    """Reverse differentiation through the inner descent (Franceschi et al., 2017; Ji, Yang, Liang, 2021).

    D is the total derivative in v of f(v, descend(θ)), the starting θ held constant.
    """

    title = "ITD"

    def step(self, problem: Problem, state: State) -> State:
        points, theta = [], state.theta
        for point, reached in self.descent(problem.inner, state.v, state.theta):
            points.append(point)
            theta = reached

        f = problem.outer.at(state.v, theta)
        direction, theta_adjoint, velocity_adjoint = f.grad_v, f.grad_theta, torch.zeros_like(theta)
        while points:
            g = points.pop()
            velocity_adjoint = add_scaled(
                self.inner_momentum * velocity_adjoint, -self.inner_lr, theta_adjoint
            )
            direction = direction + g.mixed(velocity_adjoint)
            if points:
                theta_adjoint = theta_adjoint + g.hvp(velocity_adjoint)
        return self.move_v(problem, state.update(theta=theta), direction)
