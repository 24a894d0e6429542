from dataclasses import dataclass

import torch

from bisweep.methods.core.autograd import vjp
from bisweep.methods.core.directions import points
from bisweep.methods.core.method import METHODS, Method
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled
from bisweep.methods.core.state import State
from bisweep.settings import setting


@METHODS.register("meha")
@dataclass(frozen=True)
class Meha(Method):
    """A single loop on the Moreau envelope of g; first order (R. Liu, Z. Liu, Yao, Zeng, Zhang, 2024).

    With c = c₀k^p: z ← z − η(g_θ(z) + (z − θ)/γ); v ← v − b(f_v/c + g_v(θ) − g_v(z)); then, at the new v,
    θ ← θ − a(f_θ/c + g_θ − (θ − z)/γ). Both steps pass through any prox, and g_v then includes h_v.
    """

    title = "MEHA"

    multiplier: float = setting(1.0, "the penalty c₀ at the first step", above=0, search="log", span=100)
    multiplier_power: float = setting(0.1, "p: the penalty grows as k^p", at_least=0, below=0.5, search=False)
    gamma: float = setting(2.0, "γ: how far z may stray from θ", above=0, search="log", span=30)
    z_ratio: float = setting(1.0, "z's step size η, as a multiple of inner_lr", above=0, search=False)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(z=state.theta)

    def step(self, problem: Problem, state: State) -> State:
        theta, z = state.theta, state["z"]
        c = self.multiplier * (state.step + 1) ** self.multiplier_power
        proximal = add_scaled(problem.inner.at(state.v, z).grad_theta, 1 / self.gamma, z - theta)
        eta = self.z_ratio * self.inner_lr
        z = problem.proximal(state.v, self.move_theta(z, proximal, eta, name="z"), eta)

        f, g = points(problem, state.v, theta)
        gap = g.grad_v - problem.inner.at(state.v, z).grad_v
        if h := problem.penalty:
            _, pull_back = vjp(lambda v: h(v, theta) - h(v, z), state.v)
            gap = gap + pull_back(torch.ones_like(theta[:, :1]))[0]
        state = self.move_v(problem, state, add_scaled(gap, 1 / c, f.grad_v))

        f, g = points(problem, state.v, theta)
        descent = add_scaled(add_scaled(g.grad_theta, 1 / c, f.grad_theta), 1 / self.gamma, z - theta)
        theta = problem.proximal(state.v, self.move_theta(theta, descent), self.inner_lr)
        return state.update(theta=theta, z=z)
