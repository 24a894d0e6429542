"""Classes by name."""

import sys
from collections.abc import Callable
from typing import TypeVar

from bisweep.errors import UnknownName, UsageError, note

Base = TypeVar("Base")
Registered = TypeVar("Registered", bound=type)


class Registry(dict[str, type[Base]]):
    """A dictionary of classes that suggests the nearest name, and refuses to replace an entry."""

    def __init__(self, kind: str, reserved: str = "") -> None:
        """`reserved` lists the names of the first release. A later built-in gives way to a user's class."""
        super().__init__()
        self._reserved = reserved.split()
        self.kind = kind

    def __missing__(self, name: str) -> type[Base]:
        raise UnknownName(self.kind, name, self)

    def register(self, name: str) -> Callable[[Registered], Registered]:
        """Decorate a class to make it known as `name`."""
        if not name or name != name.strip() or "," in name:
            raise UsageError(f"{name!r} cannot name a {self.kind}: it is empty, padded or holds a comma")

        def add(cls: Registered) -> Registered:
            taken = self.get(name, cls)
            if _is_built_in(taken) and not _is_built_in(cls) and name not in self._reserved:
                note(f"your {self.kind} {name!r} takes the place of bisweep's own")
            # The same class defined again, as when a notebook cell is run twice, is no clash.
            elif taken.__qualname__ != cls.__qualname__ or not _homes(taken) & _homes(cls):
                raise UsageError(f"the {self.kind} {name!r} is already defined in {taken.__module__}")
            cls.name = name  # type: ignore[attr-defined]
            self[name] = cls
            return cls

        return add


def _homes(cls: type) -> set[str]:
    """A plugin that another one imports is loaded under two names, from one file."""
    return {cls.__module__, getattr(sys.modules.get(cls.__module__), "__file__", None) or cls.__module__}


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("bisweep.")
