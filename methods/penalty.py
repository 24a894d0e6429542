from dataclasses import dataclass

import torch

from bisweep.methods.core.method import METHODS, Method
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled, dot
from bisweep.methods.core.state import State
from bisweep.settings import setting


@METHODS.register("penalty")
@dataclass(frozen=True)
class Penalty(Method):
    """Augmented Lagrangian on the constraint g_θ = 0 (Mehra, Hamm, 2021).

    Descends f + λg + ⟨ν, g_θ⟩/n + ½γ‖g_θ‖². Whenever that is minimised to within ε, the penalty γ grows,
    the multiplier ν is updated, and λ, ε and both step sizes shrink.
    """

    title = "Penalty"

    inner_steps: int = setting(10, "steps of θ per outer step", at_least=1, search="log", span=10)
    coefficient: float = setting(0.01, "starting value of λ, ε and γ", at_least=0, search="log", span=30)

    def init(self, problem: Problem, state: State) -> State:
        ones = torch.ones_like(state.theta[:, :1])
        return state.update(nu=torch.full_like(state.theta, 1e-4), gamma=self.coefficient * ones, shrink=ones)

    def step(self, problem: Problem, state: State) -> State:
        v, theta, nu, gamma, shrink = state.v, state.theta, state["nu"], state["gamma"], state["shrink"]
        lam = tolerance = self.coefficient * shrink
        mean_nu = nu / theta.shape[1]

        for _ in range(self.inner_steps):
            f, g = problem.outer.at(v, theta), problem.inner.at(v, theta)
            descent = add_scaled(f.grad_theta, lam, g.grad_theta)
            descent = descent + g.hvp(add_scaled(mean_nu, gamma, g.grad_theta))
            theta = self.move_theta(theta, descent, self.inner_lr * shrink)

        f, g = problem.outer.at(v, theta), problem.inner.at(v, theta)
        direction = f.grad_v + g.mixed(add_scaled(mean_nu, gamma, g.grad_theta))
        state = self.move_v(problem, state, direction, rate=self.outer_lr * shrink)

        settled = dot(descent, descent) + dot(direction, direction) < tolerance**2
        gamma = torch.where(settled, 1.1 * gamma, gamma)
        return state.update(
            theta=theta,
            gamma=gamma,
            shrink=torch.where(settled, 0.9 * shrink, shrink),
            nu=torch.where(settled, add_scaled(nu, gamma, g.grad_theta), nu),
            v_velocity=torch.where(settled, 0.0, state["v_velocity"]),
        )
