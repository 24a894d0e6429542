import math
from dataclasses import dataclass

from bisweep.methods.core.method import METHODS, Method
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled, dot
from bisweep.methods.core.state import State
from bisweep.settings import setting


@METHODS.register("bvfsm")
@dataclass(frozen=True)
class Bvfsm(Method):
    """Value-function barrier, linearised; first order (R. Liu, X. Liu, Zeng, J. Zhang, Y. Zhang, 2021).

    z tracks the regularised minimiser of g. The log barrier enters only through its slope w at z, which is
    the form that the BOME comparison ran.
    """

    title = "BVFSM (linearised)"

    inner_steps: int = setting(10, "steps of z, and of θ, per outer step", at_least=1, search="log", span=10)
    coefficient: float = setting(0.01, "weight of the L2 regularisers", at_least=0, search="log", span=30)
    barrier_weight: float = setting(1.0, "scale of the log barrier", at_least=0, search="log", span=30)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(z=state.theta)

    def step(self, problem: Problem, state: State) -> State:
        v, theta, z = state.v, state.theta, state["z"]
        decay = 1 / math.log(1.1 * (state.step + 1))
        ridge = self.coefficient * decay

        for _ in range(self.inner_steps):
            z = self.move_theta(z, add_scaled(problem.inner.at(v, z).grad_theta, 2 * ridge, z), name="z")
        g_z = problem.inner.at(v, z)
        weight = self.barrier_weight * decay / (g_z.value + ridge * dot(z, z) + 1e-4)

        for _ in range(self.inner_steps):
            f, g = problem.outer.at(v, theta), problem.inner.at(v, theta)
            descent = add_scaled(add_scaled(f.grad_theta, weight, g.grad_theta), 2 * ridge, theta)
            theta = self.move_theta(theta, descent)

        f, g = problem.outer.at(v, theta), problem.inner.at(v, theta)
        direction = add_scaled(f.grad_v, weight, g.grad_v - g_z.grad_v)
        return self.move_v(problem, state.update(theta=theta, z=z), direction)
