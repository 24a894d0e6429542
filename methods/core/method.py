"""The base class of all methods: how v and θ move, and how a step is taken."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from bisweep.errors import UsageError
from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.optimizer_step import CURRENT, OptimizerStep
from bisweep.methods.core.optimizers import Adam, Normalized, Sgd, adam_slots, named
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import PerRow, sub_scaled
from bisweep.methods.core.state import State
from bisweep.registry import Registry, is_built_in
from bisweep.settings import Settings, setting


class Unsupported(UsageError):
    """A method cannot honour one of its settings, or a part of the problem."""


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
    outer_optimizer: str = setting("sgd", "how v moves", choices=("sgd", "adam", "normalized"), search=False)
    inner_optimizer: str = setting("sgd", "how θ and its copies move", choices=("sgd", "adam"), search=False)
    schedule: str = setting(
        "constant", "a factor on the step sizes", choices=("constant", "cosine"), search=False
    )

    #: Settings named `*_lr` that `schedule` leaves alone, because they belong to a solver.
    solver_rates: ClassVar[tuple[str, ...]] = ("neumann_lr",)
    #: True where finite differences stand in for second derivatives, since a kink in g misleads both alike.
    needs_smooth_g: ClassVar[bool] = False
    #: The columns of a pack that are 0 for every configuration.
    _zeros: ClassVar[Sequence[Tensor]] = ()

    def init(self, problem: Problem, state: State) -> State:
        """Add the method's own variables to the starting state."""
        return state

    @abstractmethod
    def step(self, problem: Problem, state: State) -> State:
        """One outer step."""

    def move_v(self, problem: Problem, state: State, direction: Tensor, rate: PerRow | None = None) -> State:
        """Step v against `direction` with the outer optimiser, and project it.

        Under `sgd`, m ← μm + D; v ← project(v − rate · m). The rate is `outer_lr` unless given.
        """
        direction, rate = problem.condition(direction), self.outer_lr if rate is None else rate
        if self.outer_optimizer == "adam":
            direction, slots = Adam().update(direction, adam_slots(state.memory, "v", like=state.v))
        else:
            kind = Normalized if self.outer_optimizer == "normalized" else Sgd
            optimizer = kind(self.unless_zero(self.momentum))
            direction, slots = optimizer.update(direction, {"velocity": state["v_velocity"]})
        if step := CURRENT.get():
            step.moved_v = True
        return state.update(v=problem.moved(state.v, rate, direction), **named("v", slots))

    def move_theta(
        self, theta: Tensor, direction: Tensor, rate: PerRow | None = None, name: str = "theta"
    ) -> Tensor:
        """θ − rate · direction, or Adam's step. The rate is `inner_lr` unless given.

        Adam's moments are kept under `name`, so give each copy of θ a name of its own.
        """
        step, slots = self.optimizer_step(), None
        if self.inner_optimizer == "adam":
            direction, slots = Adam().update(direction, step.adam_slots(name, theta))
        return step.record(name, sub_scaled(theta, self.inner_lr if rate is None else rate, direction), slots)

    def unless_zero(self, momentum: PerRow) -> PerRow | None:
        """A momentum, or None if it is 0 throughout the pack, which saves a pass over the variable."""
        return None if any(momentum is column for column in self._zeros) else momentum

    def optimizer_step(self) -> OptimizerStep:
        """The optimisers' side of the step that is being taken."""
        step = CURRENT.get()
        if step is None and self.inner_optimizer == "adam":
            raise UsageError("inner_optimizer=adam keeps its moments in the state: call advance, not step")
        return step or OptimizerStep(self, {})

    def footprint(self, sizes: Sizes) -> Footprint:
        """What one configuration holds in memory. Extend it if the method has many points or large tables."""
        of_v, of_theta = self.outer_optimizer == "adam", self.inner_optimizer == "adam"
        return Footprint(sizes.inner_rows, 0, 2 * sizes.v * of_v + 4 * sizes.theta * of_theta)

    def acts_by_entry(self) -> bool:
        """Whether rotating v or θ may change `step`, as it does a sign or a clip.

        A task then merges no equal entries. That is the safe answer for a method of which nothing is known.
        """
        return not is_built_in(type(self))

    def landmarks(self, problem: Problem, state: State) -> dict[str, Tensor]:
        """Points shaped like θ that explain the next step, for a figure to draw."""
        return {}

    def final_scores(self, problem: Problem, state: State) -> dict[str, Tensor]:
        """`[P, 1]` figures about a finished run, which are reported for a winner and cost it nothing."""
        return {}

    @classmethod
    def stack(cls, configurations: Sequence[Self], like: Tensor) -> Self:
        """One method for a pack of configurations, with the dtype and device of `like`."""
        shared = configurations[0].shared_values()
        if any(type(config) is not cls or config.shared_values() != shared for config in configurations):
            raise ValueError("the configurations of a pack may differ only in their float settings")
        pack = copy(configurations[0])
        for name in cls.specs().keys() - shared.keys():
            column = like.new_tensor([[getattr(config, name)] for config in configurations])
            object.__setattr__(pack, name, column)
            if not any(getattr(config, name) for config in configurations):
                object.__setattr__(pack, "_zeros", (*pack._zeros, column))
        return pack

    def start(self, problem: Problem, v: Tensor, theta: Tensor, seed: int = 0) -> State:
        """The state before the first step."""
        state = State(v, theta, seed=seed, memory={"v_velocity": torch.zeros_like(v)})
        with OptimizerStep(self, state.memory) as step:
            return self.init(problem, state).update(**step.updated)

    def advance(self, problem: Problem, state: State) -> State:
        """Take a step, and count it."""
        # `set_grad_enabled` is half the cost of `no_grad`.
        with OptimizerStep(self, state.memory) as step, torch.set_grad_enabled(False):
            after = self.scheduled(state).step(problem, state)
        if after.v is not state.v and not step.moved_v:
            self._report_moved_by_hand("v", "outer_optimizer", "move_v")
        reached = (*step.reached.values(), state.theta)
        if not any(after.theta is theta for theta in reached) and problem.prox is None:
            self._report_moved_by_hand("θ", "inner_optimizer", "move_theta, descend or sgd")
        return after.counted(step.updated)

    def scheduled(self, state: State) -> Self:
        """This method with its step sizes as the schedule has them at this state."""
        if self.schedule != "cosine":
            return self
        method, factor = copy(self), (1 + math.cos(math.pi * min(state.progress, 1.0))) / 2
        vars(method).update({name: factor * getattr(self, name) for name in self._step_sizes()})
        return method

    def _step_sizes(self) -> list[str]:
        columns = (name for name, value in vars(self).items() if isinstance(value, Tensor | float))
        return [name for name in columns if name.endswith("_lr") and name not in self.solver_rates]

    def _report_moved_by_hand(self, variable: str, key: str, route: str) -> None:
        """Refuse an optimiser, or warn of a schedule, that cannot have reached this variable."""
        name = self.name or type(self).__name__
        if getattr(self, key) in ("adam", "normalized"):
            raise Unsupported(
                f"{name} cannot honour {key}={getattr(self, key)}: the {variable} that its step returns "
                f"does not come from {route}"
            )
        if self.schedule == "cosine":
            warnings.warn(
                f"{name} moves {variable} without {route}, so the schedule reaches it only through "
                f"{', '.join(self._step_sizes())}",
                stacklevel=1,
            )


def footprint_of(settings: Settings, sizes: Sizes) -> Footprint:
    """The footprint of the method `settings` at these `sizes`. A control counts as a full-batch method."""
    return settings.footprint(sizes) if isinstance(settings, Method) else Footprint(sizes.inner_rows)


METHODS: Registry[Method] = Registry("method")
