from dataclasses import dataclass

import torch
from torch import Tensor

from bisweep.methods.core.lagrangian import Lagrangian
from bisweep.methods.core.method import METHODS, Method
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled
from bisweep.methods.core.state import State
from bisweep.settings import inherited, setting


@METHODS.register("blocc")
@dataclass(frozen=True)
class Blocc(Method):
    """A penalty with two primal-dual solves, for constraints; first order (Jiang et al., 2024).

    (z, μ) seeks the saddle of g + μᵀc, and (θ, λ) that of f + γg + λᵀc, each by rounds of T descent steps and
    one ascent step. D = f_v + γ(g_v(θ) − g_v(z) − c_v(z)ᵀμ) + c_v(θ)ᵀλ. The second problem is γ times as
    steep, so θ's step size is a / max(1, γ), and λ's is max(1, γ) times μ's.
    """

    title = "BLOCC"

    inner_lr: float = inherited(Method, "inner_lr", 0.1, span=30)
    outer_lr: float = inherited(Method, "outer_lr", 0.01, span=100)
    inner_steps: int = setting(1, "descent steps T in a round", at_least=1, search=False)
    rounds: int = setting(5, "rounds of each solve per outer step", at_least=1, search="log", span=5)
    dual_lr: float = setting(0.3, "step size of the multipliers μ", above=0, search="log", span=30)
    multiplier: float = setting(10.0, "the penalty γ", above=0, search="log", span=30)

    def init(self, problem: Problem, state: State) -> State:
        zero = torch.zeros_like(Lagrangian(problem, state.v, state.theta).c)
        return state.update(z=state.theta, mu=zero, lam=zero)

    def step(self, problem: Problem, state: State) -> State:
        v, theta, z, mu, lam = state.v, state.theta, state["z"], state["mu"], state["lam"]
        gamma = torch.as_tensor(self.multiplier)
        theta_lr, lam_lr = self.inner_lr / gamma.clamp(min=1), self.dual_lr * gamma.clamp(min=1)

        def descended(x: Tensor, direction: Tensor, rate: float | Tensor, name: str) -> Tensor:
            return problem.proximal(v, self.move_theta(x, direction, rate, name), rate)

        at_z, at_theta = Lagrangian(problem, v, z), Lagrangian(problem, v, theta)
        for _ in range(self.rounds):
            for _ in range(self.inner_steps):
                z = descended(z, at_z.grad_theta(mu), self.inner_lr, "z")
                f = problem.outer.at(v, theta)
                d_theta = add_scaled(f.grad_theta, gamma, at_theta.grad_theta(lam / gamma))
                theta = descended(theta, d_theta, theta_lr, "theta")
                at_z, at_theta = Lagrangian(problem, v, z), Lagrangian(problem, v, theta)
            mu, lam = add_scaled(mu, self.dual_lr, at_z.c).relu(), add_scaled(lam, lam_lr, at_theta.c).relu()

        gap = at_theta.grad_v(lam / gamma) - at_z.grad_v(mu)
        state = state.update(theta=theta, z=z, mu=mu, lam=lam)
        state = self.move_v(problem, state, add_scaled(problem.outer.at(v, theta).grad_v, gamma, gap))
        return state.logged(**at_theta.figures())
