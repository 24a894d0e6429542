from dataclasses import dataclass

import torch

from bisweep.methods.core.method import METHODS
from bisweep.methods.core.objective import Objective
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import NeumannMethod


@METHODS.register("ttsa")
@dataclass(frozen=True)
class Ttsa(NeumannMethod):
    """Two-timescale stochastic approximation (Hong, Wai, Wang, Yang, 2023).

    θ ← θ − a·k^(−2/5)·g_θ; v ← v − b·k^(−3/5)·(f_v − J u). With p uniform in 0..K,
    u = (K + 1)·h·(I − hH)^p f_θ, whose mean is N(f_θ).
    """

    title = "TTSA"

    def step(self, problem: Problem, state: State) -> State:
        generator = state.generator()

        def draw(objective: Objective) -> Objective:
            return objective.sample(self.batch_size, generator)

        v = state.v
        g = draw(problem.inner).at(v, state.theta)
        theta = add_scaled(state.theta, -self.inner_lr * self.decay(state, 2 / 5), g.grad_theta)

        f, terms = draw(problem.outer).at(v, theta), self.solver_steps + 1
        u = terms * self.neumann_lr * f.grad_theta
        for _ in range(int(torch.randint(terms, (), generator=generator))):
            u = add_scaled(u, -self.neumann_lr, draw(problem.inner).at(v, theta).hvp(u))
        direction = f.grad_v - draw(problem.inner).at(v, theta).mixed(u)
        rate = self.outer_lr * self.decay(state, 3 / 5)
        return self.move_v(problem, state.update(theta=theta), direction, rate)
