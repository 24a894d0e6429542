"""Carries the optimisers' slots through one outer step."""

from collections.abc import Mapping
from contextvars import ContextVar
from copy import copy
from typing import Any, Self

from torch import Tensor

from bisweep.methods.core.optimizers import Slots, adam_slots, named

CURRENT: "ContextVar[OptimizerStep | None]" = ContextVar("optimizer_step", default=None)


class OptimizerStep:
    """The inner optimiser's slots during one outer step, and a record of what the optimisers moved.

    `move_theta`, `descend` and `sgd` take and return bare tensors, so slots cannot travel with their results.
    They find them here instead: within `with step:`, this is the step that `Method.optimizer_step` returns.
    """

    def __init__(self, unscheduled: Any, memory: Mapping[str, Tensor]) -> None:
        #: The method with its step sizes as they were set, before any schedule.
        self.unscheduled = unscheduled
        self._memory = memory
        #: What the next state's memory gains.
        self.updated: dict[str, Tensor] = {}
        #: Where each copy of θ stands, by its name.
        self.reached: dict[str, Tensor] = {}
        self.moved_v = False
        self._descents = 0

    def __enter__(self) -> Self:
        self._token = CURRENT.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        CURRENT.reset(self._token)

    def next_descent(self) -> str:
        """A name for a descent's variable. The nth descent of a step goes on from the nth of the last."""
        self._descents += 1
        return f"descent{self._descents}"

    def adam_slots(self, name: str, like: Tensor) -> Slots:
        """Adam's slots for the copy of θ that has this name."""
        return adam_slots(self.updated if name in self.reached else self._memory, name, like)

    def record(self, name: str, theta: Tensor, slots: Slots | None = None) -> Tensor:
        """Note that the inner optimiser took `name` to `theta`, keep any `slots`, and return `theta`."""
        self.reached[name] = theta
        if slots:
            self.updated |= named(name, slots)
        return theta

    def fork(self) -> Self:
        """A step that starts where this one stands, and leaves no trace in it."""
        other = copy(self)
        other.updated, other.reached = dict(self.updated), dict(self.reached)
        return other
