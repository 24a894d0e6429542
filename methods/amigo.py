from dataclasses import dataclass

import torch

from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import sub_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod
from bisweep.settings import setting


@METHODS.register("amigo")
@dataclass(frozen=True)
class Amigo(StochasticMethod):
    """Implicit differentiation with a warm-started stochastic linear solver (Arbel, Mairal, 2022).

    T stochastic steps of θ; K steps u ← u − a(H u − f_θ) from the last u; then D = f_v − J u.
    """

    title = "AmIGO"

    inner_steps: int = setting(10, "inner steps per outer step", at_least=1, search="log", span=10)
    solver_steps: int = setting(10, "steps of the linear solver", at_least=1, search="log", span=10)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(u=torch.zeros_like(state.theta))

    def step(self, problem: Problem, state: State) -> State:
        v, u, generator = state.v, state["u"], state.generator()
        theta = self.sgd(problem.inner, v, state.theta, self.inner_steps, generator)
        f = problem.outer.sample(self.batch_size, generator).at(v, theta)
        for _ in range(self.solver_steps):
            g = problem.inner.sample(self.batch_size, generator).at(v, theta)
            u = sub_scaled(u, self.inner_lr, g.hvp(u) - f.grad_theta)
        g = problem.inner.sample(self.batch_size, generator).at(v, theta)
        return self.move_v(problem, state.update(theta=theta, u=u), f.grad_v - g.mixed(u))
