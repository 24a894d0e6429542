"""Identifies the code of a method or a task, so that no stored run is reused after an edit.

It follows what the class can reach: its bases, their functions, and the globals, closures and imports that
those use. So an edit to one method in a file leaves the file's other methods, and its task, as they were.
"""

import dis
import inspect
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from enum import Enum
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import joblib
import numpy as np
import torch

import bisweep
from bisweep.methods import Method, Settings
from bisweep.orchestrator.record.source import instructions, normal_form, written_globals
from bisweep.orchestrator.record.trial import digest
from bisweep.registry import Registry

#: Members that cannot change a run's results, or whose effect shows in the plan's own settings.
_IGNORED = {
    *("name", "title", "family", "methods", "shared_defaults", "method_defaults", "prunes_safely"),
    *("display", "pack_size", "memory", "final_length", "_abc_impl"),
}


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
        walk = _Walk(cls)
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
    modules = (sys.modules.get(name) for cls in classes for name in _Walk(cls).modules - {"__main__"})
    return [module for module in modules if module and is_users_file(getattr(module, "__file__", None) or "")]


@cache
def is_users_file(file: str) -> bool:
    """Neither Python's, nor an installed package's, nor bisweep's."""
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return bool(file) and not any(Path(file).is_relative_to(root) for root in [*roots, *bisweep.__path__])


class _Walk:
    def __init__(self, root: type) -> None:
        self.own: dict[str, str] = {}
        self.built_in: dict[str, str] = {}
        self.modules: set[str] = set()
        self._root = root
        self._seen: dict[int, Any] = {}
        self._describe(root)

    def _follows(self, module: str) -> bool:
        # An installed plugin's own package counts as the user's.
        if module.partition(".")[0] in ("bisweep", "__main__", self._root.__module__.partition(".")[0]):
            return True
        return module not in sys.modules or is_users_file(
            getattr(sys.modules[module], "__file__", None) or ""
        )

    def _record(self, module: str, name: str, description: Any) -> None:
        self.modules.add(module)
        parts = self.built_in if module.partition(".")[0] == "bisweep" else self.own
        parts[name] = digest([parts.get(name), description])[:8]  # two things may have one name

    def _is_new(self, value: Any) -> bool:
        new = id(value) not in self._seen
        self._seen[id(value)] = value
        return new

    def _describe(self, value: Any) -> Any:
        """`value` as JSON. Code is given by its name, and recorded under that."""
        if isinstance(value, type | FunctionType | ModuleType):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
            if self._is_new(value):
                self._enter(value, module)
            return getattr(value, "__qualname__", module)
        if value is None or isinstance(
            value, bool | int | float | str | bytes | range | slice | Enum | torch.dtype
        ):
            return repr(value)
        if isinstance(value, torch.Tensor):
            return joblib.hash(value.detach().cpu().to_dense().double().numpy())
        if isinstance(value, np.ndarray | np.generic):
            return joblib.hash(value)
        if isinstance(value, Registry) or not (isinstance(value, tuple | frozenset) or self._is_new(value)):
            return None
        if isinstance(value, Mapping):
            return [[self._describe(key), self._describe(each)] for key, each in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(str(self._describe(each)) for each in value)
        if isinstance(value, tuple | list):
            return [self._describe(each) for each in value]
        return [self._describe(type(value)), *map(self._describe, self._contents(value))]

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, torch.nn.Module):
            return [repr(value), [type(layer) for layer in value.modules()], value.state_dict()]
        if wrapped := inspect.getattr_static(
            value, "__wrapped__", None
        ):  # classmethod, lru_cache and their like
            return [value.__wrapped__ if not callable(wrapped) else wrapped]
        if is_dataclass(value):
            return [getattr(value, each.name, None) for each in fields(value)]
        plain = isinstance(value, Namespace | SimpleNamespace | torch.utils.data.Dataset)
        if plain or self._follows(type(value).__module__):
            return [getattr(value, "__dict__", None)]
        return [getattr(value, "__name__", None)] if inspect.isbuiltin(value) else []

    def _enter(self, value: Any, module: str) -> None:
        if isinstance(value, FunctionType):
            self._describe(getattr(value, "__wrapped__", None))
            # A decorator's wrapper has the name and the module of what it wraps.
            if self._follows(home := value.__globals__.get("__name__", "")):
                self._enter_function(value, home)
        elif not self._follows(module):
            return
        elif isinstance(value, type):
            # A task may name a method, to try itself out with, and does not change when that does.
            if issubclass(self._root, Method) or not issubclass(value, Method) or value is self._root:
                self._enter_class(value, module)
        elif module.partition(".")[0] != "bisweep":
            for name, member in list(vars(value).items()):
                if not name.startswith("__"):
                    self._record(module, f"{module}.{name}", self._describe(member))

    def _enter_class(self, cls: type, module: str) -> None:
        self._record(module, cls.__qualname__, [self._describe(base) for base in cls.__bases__])
        members = dict(vars(cls))
        for each in fields(cls) if is_dataclass(cls) else ():
            if each.default_factory is not MISSING:
                members[each.name] = each.default_factory
            elif issubclass(cls, Method) and each.name in inspect.get_annotations(cls):  # how it is searched
                members[each.name] = [each.default, {**each.metadata, "doc": ""}]
        for name, member in members.items():
            ignored = name in _IGNORED and issubclass(cls, Settings)
            written = isinstance(member, FunctionType) and member.__code__.co_qualname.endswith(
                f"{cls.__name__}.{name}"
            )
            if not ignored and (written or not name.startswith("__")):
                self._record(module, f"{cls.__qualname__}.{name}", self._describe(member))

    def _enter_function(self, function: FunctionType, module: str) -> None:
        code, known = function.__code__, function.__globals__
        defaults = self._describe([function.__defaults__, function.__kwdefaults__])
        self._record(module, code.co_qualname, [normal_form(code), defaults])
        steps = list(instructions(code))
        used = {each.argval: known[each.argval] for each in steps if _reads_global(each, known)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet bound
                used[name] = cell.cell_contents
        # What the code itself writes to is a cache or a counter, and differs between two calls of `sweep`.
        for name in sorted(used.keys() - written_globals(code) - {"__class__"}):
            self._record(module, name, self._describe(used[name]))
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                self._follow_import("." * level.argval + step.argval, known.get("__package__"))

    def _follow_import(self, name: str, package: str | None) -> None:
        with suppress(ImportError, ValueError):
            name = resolve_name(name, package)
            top = find_spec(name.partition(".")[0])
            if top and (
                not top.origin or is_users_file(top.origin) or top.name == (package or "").partition(".")[0]
            ):
                self._describe(import_module(name))


def _reads_global(step: dis.Instruction, known: Mapping[str, Any]) -> bool:
    return (
        step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        and step.argval in known
        and not step.argval.startswith("__")
    )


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
