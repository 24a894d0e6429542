from dataclasses import dataclass

import torch

from bisweep.methods.core.directions import points, u_direction, v_direction
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import sub_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod, sampled
from bisweep.settings import inherited, setting


@METHODS.register("borep")
@dataclass(frozen=True)
class BoRep(StochasticMethod):
    """Normalised momentum, with θ refined only now and then (Hao, Gong, Liu, 2024).

    u ← u − ν(H u − f_θ); m ← βm + (1 − β)(f_v − J u); v ← v − b·m / ‖m‖. On every I-th step θ then takes N
    steps down g. With I = N = 1 this is SLIP (Gong, Hao, Liu, 2024).
    """

    title = "BO-REP"

    # A normalised step's size is a length, which a task's default for plain steps says nothing about.
    outer_lr: float = inherited(StochasticMethod, "outer_lr", 0.01, insist=True)
    momentum: float = inherited(StochasticMethod, "momentum", 0.9, search=False, insist=True)
    outer_optimizer: str = inherited(StochasticMethod, "outer_optimizer", "normalized", insist=True)
    neumann_lr: float = setting(0.1, "step size ν of u", above=0, search="log")
    inner_steps: int = setting(3, "steps N of θ each time that it moves", at_least=1, search="log", span=4)
    period: int = setting(2, "outer steps I between two moves of θ", at_least=1, search=False)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(u=torch.zeros_like(state.theta))

    def step(self, problem: Problem, state: State) -> State:
        v, theta, generator = state.v, state.theta, state.generator()
        f, g = points(sampled(problem, self.batch_size, generator), v, theta)
        u = sub_scaled(state["u"], self.neumann_lr, u_direction(f, g, state["u"]))
        direction = v_direction(f, problem.inner.sample(self.batch_size, generator).at(v, theta), u)
        if state.step % self.period == 0:
            theta = self.sgd(problem.inner, v, theta, self.inner_steps, generator)
        return self.move_v(problem, state.update(theta=theta, u=u), (1 - self.momentum) * direction)
