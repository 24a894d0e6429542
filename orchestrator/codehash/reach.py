"""Follows what a class can reach: its bases, their functions, and the globals, closures and imports of those.

So an edit to one method in a file leaves the file's other methods, and its task, as they were.
"""

import inspect
import os
import re
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from numbers import Number
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import joblib
import numpy as np
import torch

import bisweep
from bisweep.methods import METHODS, Method, Settings
from bisweep.orchestrator.codehash.source import File, read_file, uses
from bisweep.orchestrator.model.run import digest
from bisweep.registry import Registry
from bisweep.tasks import Task

#: Members that cannot change a run's results, or whose effect shows in the plan's own settings.
_IGNORED = {"name", "title", "_abc_impl"}
_IGNORED_IN_A_TASK = {
    *("family", "methods", "shared_defaults", "method_defaults", "prunes_safely", "display"),
    *("pack_size", "memory", "final_length", "gains_from_gpu"),
}
_PLAIN = bool | Number | str | bytes | range | slice | Enum | torch.dtype | re.Pattern | np.ufunc
#: Their objects are described by their public attributes. Other libraries' hold state, as a logger does.
_MODELLING_LIBRARIES = ("torch", "torchvision", "sklearn")


@cache
def is_users_file(file: str) -> bool:
    """Whether a file is the user's own: not Python's, an installed package's or bisweep's."""
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    if not file or any(Path(file).is_relative_to(root) for root in [*roots, *bisweep.__path__]):
        return False
    # `module load` and `pip install --target` put packages on the path, perhaps beside the user's own.
    return not any(
        Path(file).relative_to(folder).parts[0] in _installed_in(folder)
        for folder in Path(file).parents
        if str(folder) in map(os.path.abspath, sys.path)
    )


@cache
def _installed_in(folder: Path) -> set[str]:
    records = (path.read_text(encoding="utf-8") for path in folder.glob("*.dist-info/RECORD"))
    return {re.split("[/,]", line)[0] for record in records for line in record.splitlines()}


class Walk:
    """The checksums of all that a class can reach, by name: the user's `own`, and the `built_in` ones."""

    def __init__(self, root: type | FunctionType) -> None:
        self.own: dict[str, str] = {}
        self.built_in: dict[str, str] = {}
        self.modules: set[str] = set()
        self._root = root
        self._read = cache(read_file)
        self._seen: dict[int, Any] = {}
        #: The names that the functions reached write to, and those that some function of their file does.
        self._written: set[str] = set()
        self._perhaps_state: list[tuple[str, str, Any, File]] = []
        self._describe(root)
        # What the code itself writes to is a cache or a counter, and differs between two calls of `sweep`.
        for module, label, value, file in self._perhaps_state:
            name = label.rpartition(".")[2]
            self._record(
                module, label, file.assignments_of(name) if name in self._written else self._describe(value)
            )

    def _follows(self, module: str) -> bool:
        # An installed plugin's own package counts as the user's.
        if module.partition(".")[0] in ("bisweep", "__main__", self._root.__module__.partition(".")[0]):
            return True
        return module not in sys.modules or is_users_file(path_of(module))

    def _record(self, module: str, name: str, description: Any) -> None:
        self.modules.add(module)
        parts = self.built_in if is_built_in(module) else self.own
        parts[name] = digest([parts.get(name), description])[:8]  # two things may have one name

    def _record_value(self, module: str, label: str, value: Any, file: File) -> None:
        if not callable(value) and file.writes(label.rpartition(".")[2]):
            self._perhaps_state.append((module, label, value, file))
        else:
            self._record(module, label, self._describe(value))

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
        if isinstance(value, PurePath):  # moving a whole project changes nothing
            return str(value).removeprefix(str(Path(path_of(self._root.__module__)).parent))
        if (data := _checksum_of_data(value)) is not None:
            return data
        if value is None or isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, Registry) or not (isinstance(value, tuple | frozenset) or self._is_new(value)):
            return None
        if isinstance(value, Mapping):
            return [[self._describe(key), self._describe(item)] for key, item in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(str(self._describe(item)) for item in value)
        if isinstance(value, tuple | list):
            return [self._describe(item) for item in value]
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
            return [
                repr(value),
                [[type(module), _public(module)] for module in value.modules()],
                value.state_dict(),
            ]
        if isinstance(value, torch.jit.ScriptFunction):
            return [value.code]
        if wrapped := inspect.getattr_static(
            value, "__wrapped__", None
        ):  # classmethod, lru_cache and their like
            return [value.__wrapped__ if not callable(wrapped) else wrapped]
        if is_dataclass(value):
            return [getattr(value, entry.name, None) for entry in fields(value)]
        plain = isinstance(value, Namespace | SimpleNamespace | torch.utils.data.Dataset)
        if plain or self._follows(type(value).__module__):
            return [getattr(value, "__dict__", None)]
        if type(value).__module__.partition(".")[0] in _MODELLING_LIBRARIES:
            return [_public(value)]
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
            is_rival = issubclass(value, Method) and (value in METHODS.values() or is_built_in(module))
            if not is_rival or (isinstance(self._root, type) and issubclass(self._root, Method)):
                self._enter_class(value, module)
        elif not is_built_in(module):
            file = self._read(path_of(module))
            for name, member in list(vars(value).items()):
                if not name.startswith("__"):
                    self._record_value(module, f"{module}.{name}", member, file)

    def _enter_class(self, cls: type, module: str) -> None:
        self._record(module, cls.__qualname__, [self._describe(base) for base in cls.__bases__])
        members = dict(vars(cls))
        declared = fields(cls) if is_dataclass(cls) else ()
        for entry in declared:
            if entry.default_factory is not MISSING:
                members[entry.name] = entry.default_factory
            elif issubclass(cls, Method) and entry.name in inspect.get_annotations(cls):  # how it is searched
                members[entry.name] = [entry.default, {**entry.metadata, "doc": ""}]
        ignored = _IGNORED | _IGNORED_IN_A_TASK if issubclass(cls, Task) else _IGNORED
        file = self._read(path_of(module))
        for name, member in members.items():
            inner = inspect.unwrap(member) if isinstance(member, FunctionType) else None
            # Of the special members, most are made by Python or by @dataclass.
            is_written = inner and inner.__code__.co_qualname.endswith(f"{cls.__name__}.{name}")
            if not (name in ignored and issubclass(cls, Settings)) and (
                is_written or not name.startswith("__")
            ):
                self._record_value(module, f"{cls.__qualname__}.{name}", member, file)

    def _enter_function(self, function: FunctionType, module: str) -> None:
        code, known, file = function.__code__, function.__globals__, self._read(function.__code__.co_filename)
        source = file.function(code)
        self._written |= source.writes
        defaults = self._describe([function.__defaults__, function.__kwdefaults__])
        self._record(module, code.co_qualname, [source.text, defaults])
        names = uses(code)
        used = {name: known[name] for name in names.globals & known.keys() if not name.startswith("__")}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet bound
                used[name] = cell.cell_contents
        for name in sorted(used.keys() - {"__class__"}):
            self._record_value(module, name, used[name], file)
            if isinstance(used[name], ModuleType) and is_built_in(home := used[name].__name__):
                for attribute in sorted(names.attributes & vars(used[name]).keys() - {"__version__"}):
                    self._record_value(
                        home, attribute, getattr(used[name], attribute), self._read(path_of(home))
                    )
        for name in names.imports:
            self._follow_import(name, known.get("__package__"))

    def _follow_import(self, name: str, package: str | None) -> None:
        with suppress(ImportError, ValueError):
            name = resolve_name(name, package)
            top = find_spec(name.partition(".")[0])
            if top and (
                not top.origin or is_users_file(top.origin) or top.name == (package or "").partition(".")[0]
            ):
                self._describe(import_module(name))


def is_built_in(module: str) -> bool:
    return module.partition(".")[0] == "bisweep"


def path_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def _public(value: Any) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", {})
    return {
        name: item for name, item in attributes.items() if not name.startswith("_") and name != "training"
    }


def _checksum_of_data(value: Any) -> str | None:
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, torch.Tensor):
        return joblib.hash(value.detach().cpu().to_dense().double().numpy())
    if isinstance(value, np.ndarray | np.generic):
        return joblib.hash(value)
    if library == "pandas" and hasattr(value, "to_numpy"):
        return joblib.hash(sys.modules["pandas"].util.hash_pandas_object(value).to_numpy())
    if library == "scipy" and hasattr(value, "tocsr"):
        rows = value.tocsr().sorted_indices()
        return joblib.hash([rows.data, rows.indices, rows.indptr, rows.shape])
    return None
