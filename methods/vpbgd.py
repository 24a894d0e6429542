from dataclasses import dataclass

import torch

from bisweep.methods.core.directions import points
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod, sampled
from bisweep.settings import setting


@METHODS.register("vpbgd")
@dataclass(frozen=True)
class Vpbgd(StochasticMethod):
    """Penalty-based descent on the value-function gap; first order (Shen, Chen, 2023).

    z takes T steps down g from where it stood. Then v and θ take one step down
    min(1, 1/γ)·(f + γ(g(v, θ) − g(v, z))), with z held constant. γ follows a linear ramp.
    Where θ must stay in a set, z and θ are projected onto it.
    """

    title = "V-PBGD"

    inner_steps: int = setting(10, "steps of z per outer step", at_least=1, search="log", span=10)
    gamma_start: float = setting(1.0, "the penalty γ at the first step", at_least=0, search=False)
    gamma_end: float = setting(
        10.0, "γ at the end of the ramp, and after it", at_least=0, search="log", span=30
    )
    ramp_steps: int = setting(100, "outer steps that the ramp takes", at_least=1, search=False)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(z=state.theta)

    def step(self, problem: Problem, state: State) -> State:
        v, theta, generator = state.v, state.theta, state.generator()
        progress = min(state.step / self.ramp_steps, 1.0)
        gamma = torch.as_tensor(self.gamma_start + progress * (self.gamma_end - self.gamma_start))
        scale = 1 / gamma.clamp(min=1)

        z = self.sgd(problem.inner, v, state["z"], self.inner_steps, generator, problem.prox)
        batches = sampled(problem, self.batch_size, generator)
        (f, g), g_z = points(batches, v, theta), batches.inner.at(v, z)
        theta = self.move_theta(theta, add_scaled(f.grad_theta, gamma, g.grad_theta), self.inner_lr * scale)
        theta = problem.proximal(v, theta, self.inner_lr * scale)
        direction = scale * add_scaled(f.grad_v, gamma, g.grad_v - g_z.grad_v)
        return self.move_v(problem, state.update(theta=theta, z=z), direction).logged(multiplier=gamma)
