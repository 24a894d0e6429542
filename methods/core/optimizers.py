"""Which optimisers and schedule a method's settings ask the shared steps for."""

import inspect
from typing import Any, NamedTuple

from bisweep.errors import UsageError


class IgnoredOptimizer(UsageError):
    """A method was asked for an optimiser, but moves that variable by its own arithmetic."""


class Optimizers(NamedTuple):
    outer_adam: bool
    normalized: bool
    inner_adam: bool
    cosine: bool

    @staticmethod
    def of(method: Any) -> "Optimizers":
        names = ("outer_optimizer", "inner_optimizer", "schedule")
        outer, inner, schedule = (
            None if _is_its_own(type(method), name) else getattr(method, name) for name in names
        )
        return Optimizers(outer == "adam", outer == "normalized", inner == "adam", schedule == "cosine")


def _is_its_own(cls: type, name: str) -> bool:
    """Whether a user's class both declares and reads this name, as one may that predates the shared setting.

    It would otherwise get Adam, or a schedule, twice. A class that only changes the default does not read it.
    """
    theirs = [each for each in cls.__mro__ if not each.__module__.startswith("bisweep.")]
    members = [(key, member) for each in theirs for key, member in vars(each).items()]
    declared = any(key == name for key, _ in members)
    return declared and any(
        inspect.isfunction(member) and not key.startswith("__") and name in member.__code__.co_names
        for key, member in members
    )
