from dataclasses import dataclass

import torch

from bisweep.methods.core.directions import points, u_direction, v_direction
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import sub_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import DecayingMethod, sampled, storm
from bisweep.settings import setting


@METHODS.register("fsla")
@dataclass(frozen=True)
class Fsla(DecayingMethod):
    """A fully single loop, with recursive momentum on v (Li, Gu, Huang, 2022).

    With s = k^(−1/2): θ⁺ = θ − as·g_θ; u⁺ = u − as(H u − f_θ), at θ⁺; and, with Dv = f_v − J u on shared
    batches, E ← Dv(v, θ⁺, u⁺) + (1 − cs)(E − Dv(previous v, θ, u)); v ← v − bs·E.
    """

    title = "FSLA"

    forgetting: float = setting(
        1.0, "c: how fast the running estimate is forgotten", at_least=0, search="log", span=30
    )

    def init(self, problem: Problem, state: State) -> State:
        return state.update(u=torch.zeros_like(state.theta))

    def step(self, problem: Problem, state: State) -> State:
        v, generator, decay = state.v, state.generator(), self.scaled_decay(state, 1 / 2)
        g = problem.inner.sample(self.batch_size, generator).at(v, state.theta)
        theta = self.move_theta(state.theta, g.grad_theta, self.inner_lr * decay)
        batches = sampled(problem, self.batch_size, generator)
        u = sub_scaled(state["u"], self.inner_lr * decay, u_direction(*points(batches, v, theta), state["u"]))

        batches = sampled(problem, self.batch_size, generator)
        d_v = v_direction(*points(batches, v, theta), u)
        if state.step:
            before = v_direction(*points(batches, state["previous_v"], state.theta), state["u"])
            d_v = storm(d_v, before, state["d_v"], self.forgetting * decay)
        state = state.update(theta=theta, u=u, previous_v=v, d_v=d_v)
        return self.move_v(problem, state, d_v, self.outer_lr * decay)
