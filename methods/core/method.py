"""The base class of all methods: how v and θ move, and how a step is taken."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from bisweep.errors import UsageError
from bisweep.methods.core.adam import Moments
from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.optimizers import IgnoredOptimizer, Optimizers
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import PerRow, add_scaled, sub_scaled, unit
from bisweep.methods.core.scattered import is_scattered
from bisweep.methods.core.state import State
from bisweep.methods.core.turn import Turn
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
    _: KW_ONLY
    outer_optimizer: str = setting("sgd", "how v moves", choices=("sgd", "adam", "normalized"), search=False)
    inner_optimizer: str = setting("sgd", "how θ and its copies move", choices=("sgd", "adam"), search=False)
    schedule: str = setting(
        "constant",
        "a factor on the step sizes",
        choices=("constant", "cosine"),
        search=False,
    )

    #: Settings named `*_lr` that `schedule` leaves alone, because they belong to a solver.
    solver_rates: ClassVar[tuple[str, ...]] = ("neumann_lr",)
    #: Both are set on the copy that takes a step with an optimiser or a schedule.
    _turn: ClassVar[Turn | None] = None
    _unscheduled: ClassVar[Any] = None
    #: A pack's `momentum` if it is 0 in every row, which saves a pass over v.
    _no_momentum: ClassVar[Tensor | None] = None

    @cached_property
    def _optimizers(self) -> Optimizers:
        return Optimizers.of(self)

    def init(self, problem: Problem, state: State) -> State:
        """Add the method's own variables to the starting state."""
        return state

    @abstractmethod
    def step(self, problem: Problem, state: State) -> State:
        """One outer step."""

    def move_v(self, problem: Problem, state: State, direction: Tensor, rate: PerRow | None = None) -> State:
        """Under `sgd`, m ← μm + D; v ← project(v − rate · m). The rate is `outer_lr` unless given."""
        direction, rate = problem.condition(direction), self.outer_lr if rate is None else rate
        if self._turn:
            self._turn.moved_v = True
        if self._optimizers.outer_adam:
            moments = Moments.read(state.memory, "v", like=state.v).after(direction)
            return state.update(v=problem.project(moments.move(state.v, rate)), **moments.named("v"))
        if self.momentum is self._no_momentum:
            velocity = direction
        elif is_scattered(direction):
            velocity = (self.momentum * state["v_velocity"]).index_add_(
                1, direction.columns, direction.entries
            )
        else:
            velocity = add_scaled(direction, self.momentum, state["v_velocity"])
        step = unit(velocity) if self._optimizers.normalized else velocity
        return state.update(v=problem.moved(state.v, rate, step), v_velocity=velocity)

    def move_theta(
        self, theta: Tensor, direction: Tensor, rate: PerRow | None = None, name: str = "theta"
    ) -> Tensor:
        """θ − rate · direction, or Adam's step. The rate is `inner_lr` unless given.

        Adam's moments are kept under `name`, so give each copy of θ a name of its own.
        """
        rate = self.inner_lr if rate is None else rate
        if self._turn:
            return self._turn.move(name, theta, direction, rate)
        if self._optimizers.inner_adam:
            raise UsageError("inner_optimizer=adam keeps its moments in the state: call advance, not step")
        return sub_scaled(theta, rate, direction)

    def footprint(self, sizes: Sizes) -> Footprint:
        """Extend this if the method holds many points or large tables, so that its packs fit in memory."""
        moments = 2 * sizes.v * self._optimizers.outer_adam
        return Footprint(sizes.inner_rows, 0, moments + 4 * sizes.theta * self._optimizers.inner_adam)

    def acts_by_entry(self) -> bool:
        """Whether rotating v or θ would change the run. A task may then not merge equal entries."""
        return self._optimizers.outer_adam or self._optimizers.inner_adam

    def landmarks(self, problem: Problem, state: State) -> dict[str, Tensor]:
        """Points shaped like θ that explain the next step, for a figure to draw."""
        return {}

    @classmethod
    def stack(cls, configurations: Sequence[Self], like: Tensor) -> Self:
        """One method for a pack of configurations, with the dtype and device of `like`."""
        shared = configurations[0].shared_values()
        if any(type(each) is not cls or each.shared_values() != shared for each in configurations):
            raise ValueError("the configurations of a pack may differ only in their float settings")
        pack = copy(configurations[0])
        for name in cls.specs().keys() - shared.keys():
            object.__setattr__(pack, name, like.new_tensor([[getattr(row, name)] for row in configurations]))
        if not any(row.momentum for row in configurations):
            object.__setattr__(pack, "_no_momentum", pack.momentum)
        return pack

    def start(self, problem: Problem, v: Tensor, theta: Tensor, seed: int = 0) -> State:
        """The state before the first step."""
        state = State(v, theta, seed=seed, memory={"v_velocity": torch.zeros_like(v)})
        method = self._for_step(state)
        state = method.init(problem, state)
        return method._turn.close(state) if method._turn else state

    def advance(self, problem: Problem, state: State) -> State:
        """Take a step, and count it."""
        method = self._for_step(state)
        with torch.set_grad_enabled(False):  # half the cost of `no_grad`
            after = method.step(problem, state)
        if method._turn:
            self._report_ignored(**method._turn.moved_by_hand(state, after))
            after = method._turn.close(after)
        return after._with(step=state.step + 1)

    def _for_step(self, state: State) -> Self:
        """This method with its step sizes as the schedule has them now, and its inner optimiser ready."""
        if not any(self._optimizers):
            return self
        changes: dict[str, Any] = {
            "_turn": Turn(state.memory, self._optimizers.inner_adam),
            "_unscheduled": self,
        }
        if self._optimizers.cosine:
            factor = (1 + math.cos(math.pi * min(state.progress, 1.0))) / 2
            changes |= {name: factor * getattr(self, name) for name in self._step_sizes()}
        return self._with(**changes)

    def _with(self, **attributes: Any) -> Self:
        method = copy(self)
        vars(method).update(attributes)
        return method

    def _step_sizes(self) -> list[str]:
        columns = (name for name, value in vars(self).items() if isinstance(value, Tensor | float))
        return [name for name in columns if name.endswith("_lr") and name not in self.solver_rates]

    def _report_ignored(self, v: bool, theta: bool) -> None:
        """Say which settings did not reach the variables that the step moved by hand."""
        name = self.name or type(self).__name__
        outer_adam, normalized, inner_adam, cosine = self._optimizers
        for by_hand, variable, key, asked, route in (
            (v, "v", "outer_optimizer", outer_adam or normalized, "move_v"),
            (theta, "θ", "inner_optimizer", inner_adam, "move_theta, descend or sgd"),
        ):
            if by_hand and asked:
                raise IgnoredOptimizer(
                    f"{name} cannot honour {key}={getattr(self, key)}: the {variable} that its step returns "
                    f"does not come from {route}"
                )
            if by_hand and cosine:
                warnings.warn(
                    f"{name} moves {variable} without {route}, so the schedule reaches it only through "
                    f"{', '.join(self._step_sizes())}",
                    stacklevel=1,
                )


def footprint_of(settings: Settings, sizes: Sizes) -> Footprint:
    """The footprint of the method `settings` at these `sizes`. A control counts as a full-batch method."""
    return settings.footprint(sizes) if isinstance(settings, Method) else Footprint(sizes.inner_rows)


METHODS: Registry[Method] = Registry(
    "method",
    reserved="aid_cg aid_fp amigo bome bsg1 bvfsm f2sa itd mrbo penalty saba soba stocbio ttsa vpbgd vrbo",
)
