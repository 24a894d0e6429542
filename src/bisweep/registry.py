"""Classes by name."""

import sys
from collections.abc import Callable
from typing import TypeVar

from bisweep.errors import UnknownName, UsageError
from bisweep.log import note

Base = TypeVar("Base")
Registered = TypeVar("Registered", bound=type)


class Registry(dict[str, type[Base]]):
    """A dictionary of classes that suggests the nearest name.

    A user's class takes the place of a built-in one of its name, whichever came first. Any other clash
    is refused.
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def __missing__(self, name: str) -> type[Base]:
        raise UnknownName(self.kind, name, self)

    def register(self, name: str) -> Callable[[Registered], Registered]:
        """Decorate a class to make it known as `name`."""
        if not name or name != name.strip() or "," in name:
            raise UsageError(f"{name!r} cannot name a {self.kind}: it is empty, padded or holds a comma")

        def add(cls: Registered) -> Registered:
            taken = self.get(name, cls)
            if is_built_in(taken) != is_built_in(cls):
                note(f"your {self.kind} {name!r} takes the place of bisweep's own")
            # The same class defined again, as when a notebook cell is run twice, is no clash.
            elif taken.__qualname__ != cls.__qualname__ or not _homes(taken) & _homes(cls):
                raise UsageError(f"the {self.kind} {name!r} is already defined in {taken.__module__}")
            cls.name = name  # type: ignore[attr-defined]
            self[name] = taken if is_built_in(cls) and not is_built_in(taken) else cls
            return cls

        return add


def _homes(cls: type) -> set[str]:
    """The module and the file of a class. A plugin that another imports has two modules, but one file."""
    return {cls.__module__, getattr(sys.modules.get(cls.__module__), "__file__", None) or cls.__module__}


def is_built_in(cls: type) -> bool:
    """Whether bisweep itself defines the class."""
    return cls.__module__.startswith("bisweep.")
