from dataclasses import dataclass

import torch

from bisweep.methods.core.lagrangian import Lagrangian
from bisweep.methods.core.method import METHODS, Method
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled, sub_scaled
from bisweep.methods.core.state import State
from bisweep.settings import inherited, setting


@METHODS.register("gaffa")
@dataclass(frozen=True)
class Gaffa(Method):
    """A single loop on a gap function, for constraints; first order (Yao, Yin, Zeng, Zhang, 2025).

    With L(θ, μ) = g + μᵀc and p = p₀k^q: z ← z − η(L_θ(z, μ) + (z − θ)/γ₁); λ = [μ + γ₂c(θ)]₊. Then v steps
    along f_v/p + L_v(θ, λ) − L_v(z, μ), θ along f_θ/p + L_θ(θ, λ) − (θ − z)/γ₁, and μ along
    (λ − μ)/γ₂ − c(z), within [0, r].
    """

    title = "BiC-GAFFA"

    # With six settings to search, a narrow start finds more. `auto` widens a range whose edge wins.
    inner_lr: float = inherited(Method, "inner_lr", 0.03, span=30)
    outer_lr: float = inherited(Method, "outer_lr", 0.02, span=30)
    multiplier: float = setting(3.0, "the penalty p₀ at the first step", above=0, search="log", span=30)
    multiplier_power: float = setting(0.3, "q: the penalty grows as k^q", at_least=0, below=0.5, search=False)
    gamma: float = setting(3.0, "γ₁: how far z may stray from θ", above=0, search="log", span=10)
    dual_gamma: float = setting(3.0, "γ₂: how far λ may stray from μ", above=0, search="log", span=10)
    dual_limit: float = setting(1e4, "r: the largest multiplier", above=0, search=False)
    z_ratio: float = setting(
        1.0, "z's step size η, as a multiple of inner_lr", above=0, search="log", span=10
    )

    def init(self, problem: Problem, state: State) -> State:
        return state.update(z=state.theta, mu=torch.zeros_like(Lagrangian(problem, state.v, state.theta).c))

    def step(self, problem: Problem, state: State) -> State:
        v, theta, z, mu = state.v, state.theta, state["z"], state["mu"]
        p, eta = self.multiplier * (state.step + 1) ** self.multiplier_power, self.z_ratio * self.inner_lr
        d_z = add_scaled(Lagrangian(problem, v, z).grad_theta(mu), 1 / self.gamma, z - theta)
        z = problem.proximal(v, self.move_theta(z, d_z, eta, name="z"), eta)

        f = problem.outer.at(v, theta)
        at_theta, at_z = Lagrangian(problem, v, theta), Lagrangian(problem, v, z)
        lam = add_scaled(mu, self.dual_gamma, at_theta.c).relu()
        d_v = f.grad_v / p + at_theta.grad_v(lam) - at_z.grad_v(mu)
        d_theta = f.grad_theta / p + at_theta.grad_theta(lam) - (theta - z) / self.gamma
        d_mu = (lam - mu) / self.dual_gamma - at_z.c

        theta = problem.proximal(v, self.move_theta(theta, d_theta), self.inner_lr)
        mu = sub_scaled(mu, self.inner_lr, d_mu).relu().clamp(max=self.dual_limit)
        return self.move_v(problem, state.update(theta=theta, z=z, mu=mu), d_v).logged(**at_theta.figures())
