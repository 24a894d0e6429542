from dataclasses import dataclass

from bisweep.methods.core.descending import DescendingMethod
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import dot
from bisweep.methods.core.state import State


@METHODS.register("bsg1")
@dataclass(frozen=True)
class Bsg1(DescendingMethod):
    """Rank-one stand-ins for H and J; first order, with no guarantee (Giovannelli, Kent, Vicente, 2021).

    D = f_v − ⟨f_θ, g_θ⟩ / (‖g_θ‖² + 1e-4) · g_v.
    """

    title = "BSG-1"

    def step(self, problem: Problem, state: State) -> State:
        theta = self.descend(problem.inner, state.v, state.theta)
        f, g = problem.outer.at(state.v, theta), problem.inner.at(state.v, theta)
        scale = dot(f.grad_theta, g.grad_theta) / (dot(g.grad_theta, g.grad_theta) + 1e-4)
        return self.move_v(problem, state.update(theta=theta), f.grad_v - scale * g.grad_v)
