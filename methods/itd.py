from collections import deque
from dataclasses import KW_ONLY, dataclass, replace

import torch

from bisweep.methods.core.adam import Moments
from bisweep.methods.core.descending import DescendingMethod
from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.objective import Point
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import sub_scaled
from bisweep.methods.core.state import State
from bisweep.settings import setting


@METHODS.register("itd")
@dataclass(frozen=True)
class Itd(DescendingMethod):
    """Reverse differentiation through the inner descent (Franceschi et al., 2017; Ji, Yang, Liang, 2021).

    D is the total derivative in v of f(v, descend(θ)), the starting θ and Adam's moments held constant.
    With `truncate`, so is all that comes before the last so many steps (Shaban, Cheng, Hatch, Boots, 2019).
    """

    title = "ITD"

    _: KW_ONLY
    truncate: int = setting(0, "the last inner steps to reverse through; 0 is all", at_least=0, search=False)

    def step(self, problem: Problem, state: State) -> State:
        path: deque[tuple[Point, Moments | None]] = deque(maxlen=self.truncate or None)
        for point, reached in self.descent(problem.inner, state.v, state.theta):
            path.append((point, self._turn.latest if self._turn else None))
            theta = reached

        f = problem.outer.at(state.v, theta)
        direction, theta_adjoint, adjoint = f.grad_v, f.grad_theta, torch.zeros_like(theta)
        of_moments = (adjoint, adjoint)
        while path:
            # `adjoint` is that of the step's gradient, which under heavy-ball steps is the velocity's too.
            g, moments = path.pop()
            if moments:
                adjoint, of_moments = moments.reverse(g.grad_theta, self.inner_lr, theta_adjoint, of_moments)
            else:
                adjoint = sub_scaled(self.inner_momentum * adjoint, self.inner_lr, theta_adjoint)
            direction = direction + g.mixed(adjoint)
            if path:
                theta_adjoint = theta_adjoint + g.hvp(adjoint)
        return self.move_v(problem, state.update(theta=theta), direction)

    def footprint(self, sizes: Sizes) -> Footprint:
        usual, kept = super().footprint(sizes), min(self.truncate or self.inner_steps, self.inner_steps)
        moments = 2 * kept * sizes.theta * self._optimizers.inner_adam
        return replace(usual, points=kept, numbers=usual.numbers + moments)
