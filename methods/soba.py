from dataclasses import dataclass

import torch

from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import sub_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import DecayingMethod


@METHODS.register("soba")
@dataclass(frozen=True)
class Soba(DecayingMethod):
    """One stochastic step of θ, u and v at once (Dagréou, Ablin, Vaiter, Moreau, 2022).

    θ ← θ − a·g_θ; u ← u − a(H u + f_θ); v ← v − b(f_v + J u), with a and b scaled by k^(−1/2).
    """

    title = "SOBA"

    def init(self, problem: Problem, state: State) -> State:
        return state.update(u=torch.zeros_like(state.theta))

    def step(self, problem: Problem, state: State) -> State:
        v, theta, u, generator = state.v, state.theta, state["u"], state.generator()
        f = problem.outer.sample(self.batch_size, generator).at(v, theta)
        g = problem.inner.sample(self.batch_size, generator).at(v, theta)
        decay = self.scaled_decay(state, 1 / 2)
        rate = self.inner_lr * decay
        state = state.update(
            theta=self.move_theta(theta, g.grad_theta, rate),
            u=sub_scaled(u, rate, g.hvp(u) + f.grad_theta),
        )
        return self.move_v(problem, state, f.grad_v + g.mixed(u), self.outer_lr * decay)
