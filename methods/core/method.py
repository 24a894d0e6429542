"""The base class of all methods, with the two pieces that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bisweep.methods.core.objective import Objective, Point
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import PerRow, add_scaled
from bisweep.methods.core.state import State
from bisweep.registry import Registry
from bisweep.settings import Settings, setting


@dataclass(frozen=True)
class Method(Settings, ABC):
    """An update rule, written once for packs.

    Inside `init` and `step`, v and θ are flat `[P, n]` tensors and each float setting is a `[P, 1]` column.
    A branch on a row's values must be a `torch.where`, and no tensor may be changed in place.
    """

    inner_lr: float = setting(0.01, "step size of the inner descent", above=0, search="log")
    outer_lr: float = setting(0.01, "step size of v", at_least=0, search="log")
    momentum: float = setting(
        0.0, "heavy-ball momentum of the outer step", at_least=0, below=1, search=(0.0, 0.9)
    )

    def init(self, problem: Problem, state: State) -> State:
        """Add the method's own variables to the starting state."""
        return state

    @abstractmethod
    def step(self, problem: Problem, state: State) -> State:
        """One outer step."""

    def move_v(self, problem: Problem, state: State, direction: Tensor, rate: PerRow | None = None) -> State:
        """m ← μm + D; v ← project(v − rate · m). The rate is `outer_lr` unless given."""
        velocity = add_scaled(problem.condition(direction), self.momentum, state["v_velocity"])
        v = add_scaled(state.v, -(self.outer_lr if rate is None else rate), velocity)
        return state.update(v=problem.project(v), v_velocity=velocity)

    @classmethod
    def stack(cls, configurations: Sequence[Self], like: Tensor) -> Self:
        """One method for a pack of configurations, with the dtype and device of `like`."""
        shared = configurations[0].shared_values()
        if any(type(each) is not cls or each.shared_values() != shared for each in configurations):
            raise ValueError("the configurations of a pack may differ only in their float settings")
        pack = copy(configurations[0])
        for name in cls.specs().keys() - shared.keys():
            object.__setattr__(pack, name, like.new_tensor([[getattr(row, name)] for row in configurations]))
        return pack

    def start(self, problem: Problem, v: Tensor, theta: Tensor, seed: int = 0) -> State:
        """The state before the first step."""
        return self.init(problem, State(v, theta, seed=seed, memory={"v_velocity": torch.zeros_like(v)}))

    def advance(self, problem: Problem, state: State) -> State:
        """Take a step, and count it."""
        with torch.no_grad():
            return replace(self.step(problem, state), step=state.step + 1)


@dataclass(frozen=True)
class DescendingMethod(Method):
    """A method that takes T full-batch steps on g within each outer step."""

    inner_steps: int = setting(10, "inner steps per outer step", at_least=1, search="log", span=10)
    inner_momentum: float = setting(
        0.0, "heavy-ball momentum of the inner descent", at_least=0, below=1, search=False
    )

    def descend(self, inner: Objective, v: Tensor, theta: Tensor, start: Point | None = None) -> Tensor:
        """From b = 0, T times: b ← βb + g_θ; θ ← θ − αb. Pass `start` if g at (v, θ) is at hand."""
        for _, reached in self.descent(inner, v, theta, start):
            theta = reached
        return theta

    def descent(
        self, inner: Objective, v: Tensor, theta: Tensor, start: Point | None = None
    ) -> Iterator[tuple[Point, Tensor]]:
        """Each step of `descend`: the point that it leaves, and the θ that it reaches."""
        point = start or inner.at(v, theta)
        velocity = point.grad_theta
        for step in range(self.inner_steps):
            if step:
                point = inner.at(v, theta)
                velocity = add_scaled(point.grad_theta, self.inner_momentum, velocity)
            theta = add_scaled(theta, -self.inner_lr, velocity)
            yield point, theta


METHODS: Registry[Method] = Registry(
    "method",
    reserved="aid_cg aid_fp amigo bome bsg1 bvfsm f2sa itd mrbo penalty saba soba stocbio ttsa vpbgd vrbo",
)
