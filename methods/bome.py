from dataclasses import dataclass

import torch
from torch import Tensor

from bisweep.methods.core.descending import DescendingMethod
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.optimizer_step import OptimizerStep
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled, dot, ratio_or_zero
from bisweep.methods.core.state import State
from bisweep.settings import setting


@METHODS.register("bome")
@dataclass(frozen=True)
class Bome(DescendingMethod):
    """Dynamic-barrier descent on the value-function gap; first order (Liu, Ye, Wright, Stone, Liu, 2022).

    With θ̂ = descend(θ) held constant and q̂ = g(v, θ) − g(v, θ̂), both v and θ step along ∇f + λ∇q̂, where
    λ = max(φ − ⟨∇q̂, ∇f⟩, 0) / ‖∇q̂‖².
    """

    title = "BOME"

    theta_lr: float = setting(0.01, "step size of θ", above=0, search="log")
    eta: float = setting(0.5, "barrier strength η", at_least=0, search="log", span=30)
    barrier: str = setting(
        "gradient",
        "φ is η‖∇q̂‖², η·q̂ or η‖∇q̂‖",
        choices=("gradient", "gap", "norm"),
        search=("gradient", "gap"),
    )

    def init(self, problem: Problem, state: State) -> State:
        return state.update(theta_velocity=torch.zeros_like(state.theta))

    def step(self, problem: Problem, state: State) -> State:
        v, theta = state.v, state.theta
        f, g = problem.outer.at(v, theta), problem.inner.at(v, theta)
        g_hat = problem.inner.at(v, self.descend(problem.inner, v, theta, start=g))

        q_v, q_theta = g.grad_v - g_hat.grad_v, g.grad_theta
        gap = g.value - g_hat.value
        q_squared = dot(q_v, q_v) + dot(q_theta, q_theta)
        alignment = dot(q_v, f.grad_v) + dot(q_theta, f.grad_theta)
        phi = self.eta * {"gradient": q_squared, "gap": gap, "norm": q_squared.sqrt()}[self.barrier]
        multiplier = ratio_or_zero((phi - alignment).clamp(min=0), q_squared)

        d_v = add_scaled(f.grad_v, multiplier, q_v)
        d_theta = add_scaled(f.grad_theta, multiplier, q_theta)
        adam = self.inner_optimizer == "adam"
        velocity = d_theta if adam else add_scaled(d_theta, self.momentum, state["theta_velocity"])
        state = state.update(theta=self.move_theta(theta, velocity, self.theta_lr), theta_velocity=velocity)
        stationarity = dot(d_v, d_v) + dot(d_theta, d_theta) + gap
        state = self.move_v(problem, state, d_v)
        return state.logged(multiplier=multiplier, gap=gap, stationarity=stationarity)

    def landmarks(self, problem: Problem, state: State) -> dict[str, Tensor]:
        with OptimizerStep(self, state.memory):
            return {"theta_hat": self.scheduled(state).descend(problem.inner, state.v, state.theta)}
