from dataclasses import dataclass

import torch

from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod, sampled
from bisweep.settings import setting


@METHODS.register("f2sa")
@dataclass(frozen=True)
class F2sa(StochasticMethod):
    """Fully first-order stochastic approximation (Kwon, Kwon, Wright, Nowak, 2023).

    T times, z descends g and θ descends f + λg; then D = f_v + λ(g_v(θ) − g_v(z)), and λ grows by δ.
    The curvature of f + λg grows with λ, so θ's step size is a / max(1, λ).
    """

    title = "F2SA"

    inner_steps: int = setting(10, "steps of z, and of θ, per outer step", at_least=1, search="log", span=10)
    multiplier: float = setting(1.0, "λ at the start", above=0, search="log", span=30)
    multiplier_growth: float = setting(0.01, "δ: added to λ after each step", at_least=0, search=False)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(z=state.theta)

    def step(self, problem: Problem, state: State) -> State:
        v, theta, z, generator = state.v, state.theta, state["z"], state.generator()
        multiplier = torch.as_tensor(self.multiplier + self.multiplier_growth * state.step)
        theta_lr = self.inner_lr / multiplier.clamp(min=1)

        # z and θ share each batch of g, so that its noise cancels in their difference, which λ magnifies.
        for _ in range(self.inner_steps):
            batches = sampled(problem, self.batch_size, generator)
            f, g = batches.outer, batches.inner
            z = self.move_theta(z, g.at(v, z).grad_theta, name="z")
            descent = add_scaled(f.at(v, theta).grad_theta, multiplier, g.at(v, theta).grad_theta)
            theta = self.move_theta(theta, descent, theta_lr)

        batches = sampled(problem, self.batch_size, generator)
        f, g = batches.outer, batches.inner
        direction = add_scaled(f.at(v, theta).grad_v, multiplier, g.at(v, theta).grad_v - g.at(v, z).grad_v)
        return self.move_v(problem, state.update(theta=theta, z=z), direction).logged(multiplier=multiplier)
