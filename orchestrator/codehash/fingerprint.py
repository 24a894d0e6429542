"""Identifies the code of a method or a task, and the arguments of an Optuna sampler or pruner."""

import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

import bisweep
from bisweep.orchestrator.codehash.reach import Walk, is_built_in, is_users_file, path_of
from bisweep.orchestrator.model.evidence import Fingerprint
from bisweep.orchestrator.model.run import digest
from bisweep.settings import Settings

_DEEPEST_ARGUMENT = 4


def fingerprint(cls: type[Settings]) -> Fingerprint:
    walk = Walk(cls)
    return Fingerprint(walk.own, digest(walk.built_in), cls.revision, bisweep.__version__)


def users_modules(*classes: type) -> list[ModuleType]:
    """The modules that the classes reach and that are not installed, so that a worker may lack them."""
    names = (name for cls in classes for name in Walk(cls).modules - {"__main__"})
    return [sys.modules[name] for name in names if not is_built_in(name) and is_users_file(path_of(name))]


def arguments_of(made: Any) -> dict[str, str]:
    """The `class` of a sampler or pruner, and the plain values that it holds, by their path."""
    return {"class": type(made).__name__} | dict(_held(made, "", _DEEPEST_ARGUMENT))


def _held(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, bool | int | float | str):
        yield path, repr(value)
    elif isinstance(value, np.random.RandomState):
        yield path, str(value.get_state()[1][0])  # type: ignore[index]  # its seed, until it is drawn from
    elif isinstance(value, FunctionType):
        if not value.__module__.startswith("optuna."):
            yield path, digest(Walk(value).own)
    elif depth:
        for name, part in _parts(value).items():
            yield from _held(part, f"{path}.{name.lstrip('_')}".lstrip("."), depth - 1)


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {str(key): part for key, part in value.items()}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    attributes = getattr(value, "__dict__", {})
    bases = [base for base in type(value).__mro__ if base.__module__.startswith("optuna.")]
    if not bases or bases[0] is type(value):
        return attributes if bases else {}
    # A user's own class may keep a history too, which differs between two calls.
    arguments = {name for base in type(value).__mro__ for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    own = {name: part for name, part in attributes.items() if name.lstrip("_") in arguments}
    return own | {"code": digest(Walk(type(value)).own)}
