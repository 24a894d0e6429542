from dataclasses import dataclass

import torch

from bisweep.methods.core.directions import directions
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import sub_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod, sampled
from bisweep.settings import inherited, setting


@METHODS.register("masoba")
@dataclass(frozen=True)
class MaSoba(StochasticMethod):
    """SOBA with constant steps and a moving average of v's direction (Chen, Xiao, Balasubramanian, 2024).

    θ ← θ − a·g_θ; u ← u − a(H u − f_θ); h ← (1 − ρ)h + ρ(f_v − J u); v ← v − b·h.
    """

    title = "MA-SOBA"

    # The average is this method's momentum.
    momentum: float = inherited(StochasticMethod, "momentum", 0.0, search=False, insist=True)
    averaging: float = setting(
        0.1, "ρ: the newest direction's share of the average", above=0, at_most=1, search="log", span=10
    )

    def init(self, problem: Problem, state: State) -> State:
        return state.update(u=torch.zeros_like(state.theta), average=torch.zeros_like(state.v))

    def step(self, problem: Problem, state: State) -> State:
        theta, u = state.theta, state["u"]
        d = directions(sampled(problem, self.batch_size, state.generator()), theta, u, state.v)
        average = state["average"].lerp(d.v, self.averaging)
        theta, u = self.move_theta(theta, d.theta), sub_scaled(u, self.inner_lr, d.u)
        return self.move_v(problem, state.update(theta=theta, u=u, average=average), average)
