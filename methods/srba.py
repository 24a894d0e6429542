from dataclasses import dataclass, replace

import torch

from bisweep.methods.core.directions import directions
from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import sub_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod, sampled
from bisweep.settings import setting


@METHODS.register("srba")
@dataclass(frozen=True)
class Srba(StochasticMethod):
    """SOBA's directions with SARAH's variance reduction (Dagréou, Moreau, Vaiter, Ablin, 2024).

    E tracks D = (g_θ, H u − f_θ, f_v − J u). It is taken on all rows every q steps, and otherwise gains
    D(now) − D(previous) on one pair of batches. θ, u and v step along it by a, a and b.
    """

    title = "SRBA"

    period: int = setting(64, "steps q between passes over all rows", at_least=1, search="log", span=10)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(u=torch.zeros_like(state.theta))

    def step(self, problem: Problem, state: State) -> State:
        theta, u, v = state.theta, state["u"], state.v
        if state.step % self.period == 0:
            d_theta, d_u, d_v = directions(problem, theta, u, v)
        else:
            batches = sampled(problem, self.batch_size, state.generator())
            now = directions(batches, theta, u, v)
            before = directions(batches, state["previous_theta"], state["previous_u"], state["previous_v"])
            d_theta = state["d_theta"] + (now.theta - before.theta)
            d_u, d_v = state["d_u"] + (now.u - before.u), state["d_v"] + (now.v - before.v)
        state = state.update(previous_theta=theta, previous_u=u, previous_v=v)
        state = state.update(d_theta=d_theta, d_u=d_u, d_v=d_v)
        state = state.update(theta=self.move_theta(theta, d_theta), u=sub_scaled(u, self.inner_lr, d_u))
        return self.move_v(problem, state, d_v)

    def footprint(self, sizes: Sizes) -> Footprint:
        return replace(super().footprint(sizes), rows=sizes.inner_rows)
