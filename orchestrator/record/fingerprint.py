"""Identifies the code of a method or a task, so that no stored run is reused after an edit."""

import inspect
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType

import bisweep
from bisweep.methods import Settings
from bisweep.orchestrator.record.reach import Walk, is_built_in, is_users_file, path_of
from bisweep.orchestrator.record.trial import digest


@dataclass(frozen=True)
class Fingerprint:
    #: A checksum for each function and constant of the user's, by name.
    own: dict[str, str] = field(default_factory=dict)
    #: One for all that it reaches of bisweep, which can be compared within one version only.
    built_in: str = ""
    revision: int = 1
    version: str = ""

    @staticmethod
    def of(cls: type[Settings]) -> "Fingerprint":
        walk = Walk(cls)
        return Fingerprint(walk.own, digest(walk.built_in), cls.revision, bisweep.__version__)


def changes(stored: Fingerprint | str | None, cls: type[Settings], now: Fingerprint) -> list[str]:
    """The names of what differs. Format 1 stored a checksum for a user's class, and none for a built-in."""
    if not isinstance(stored, Fingerprint):
        edited = ["its source"] if stored != _format_1_checksum(cls) else []
        return edited + (["its revision"] if now.revision != 1 else [])
    found = sorted(name for name in stored.own | now.own if stored.own.get(name) != now.own.get(name))
    if stored.revision != now.revision:
        found.append("its revision")
    elif stored.version == now.version and stored.built_in != now.built_in:
        found.append("bisweep's own source")
    return found


def users_modules(*classes: type) -> list[ModuleType]:
    """Those that the classes reach and that are not installed, so a worker may be unable to import them."""
    names = (name for cls in classes for name in Walk(cls).modules - {"__main__"})
    return [sys.modules[name] for name in names if not is_built_in(name) and is_users_file(path_of(name))]


def _format_1_checksum(cls: type) -> str | None:
    if cls.__module__.startswith("bisweep."):
        return None
    if checksum := getattr(sys.modules.get(cls.__module__), "__source_checksum__", None):
        return str(checksum)
    sources = []
    for base in cls.__mro__:
        for member in vars(base).values() if not base.__module__.startswith("bisweep.") else ():
            if inspect.isfunction(member):
                with suppress(OSError):  # those that @dataclass generates have no source
                    sources.append(inspect.getsource(member))
    return digest(sources)
