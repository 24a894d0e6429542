"""Watches the Python values that a user's code has read, since a trace holds them as they were."""

import dis
import gc
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from inspect import ismemberdescriptor, isroutine
from itertools import chain, repeat
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bisweep import torch_private
from bisweep.tasks.tracing.recording import Untraceable

#: What these give differs from call to call, and no attribute shows it.
_CHANGING_MODULES = {"random", "numpy.random", "time", "datetime", "secrets", "uuid"}
_CHANGING = (Iterator, random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
#: Every replay looks at all that is watched. Of a larger array, it looks only at which array it is.
MOST_WATCHED = 10_000


class Reads:
    """The user's functions that have run, and the objects that they have held."""

    def __init__(self) -> None:
        self.globals: dict[CodeType, dict[str, Any]] = {}
        self.held: list[Any] = []
        self.leaves_torch = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        profiler: Any = sys.getprofile()
        was_collecting = gc.isenabled()
        gc.disable()  # the collector's callbacks and finalisers would be taken for the user's code
        sys.setprofile(self._hear)
        try:
            yield
        finally:
            profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)
            if was_collecting:
                gc.enable()

    def _hear(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":  # these read a tensor with no operator that a recorder would see
            is_read = called.__name__ in ("numpy", "tolist") and isinstance(called.__self__, Tensor)
            self.leaves_torch |= is_read
        elif event in ("call", "return") and not _is_trusted(frame.f_globals):
            self.globals[frame.f_code] = frame.f_globals
            self.held += [value for value in frame.f_locals.values() if not isinstance(value, Iterator)]


class Guard:
    """Watches every attribute, global, closure and container that the code could reach by a name in it."""

    def __init__(self, reads: Reads) -> None:
        if reads.leaves_torch:
            raise Untraceable("it reads a tensor's values, by `.numpy()` or `.tolist()`")
        written = (name for code in reads.globals for name in (*code.co_names, *code.co_consts))
        self._names = {name for name in written if isinstance(name, str)}  # with those for `getattr`
        self._seen: dict[int, Any] = {}  # held, so that no other object gets one of these ids
        self._owners, self._attributes = list[Any](), list[str]()
        self._tables, self._keys = list[dict](), list[str]()
        self._containers: list[Iterable[Any]] = []
        self._arrays: list[np.ndarray] = []
        waiting = [*reads.held]
        for code, table in reads.globals.items():
            named = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
            for name in table.keys() & named:
                self._tables.append(table)
                self._keys.append(name)
                waiting.append(table[name])
        for cell in _cells(reads.globals):
            waiting += self._watch(cell, ["cell_contents"])
        while waiting:
            if id(value := waiting.pop()) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._parts(value)
            if len(self._seen) + len(waiting) > MOST_WATCHED:
                raise Untraceable("it reads more Python values than can be watched")
        self._then = self._now()

    def holds(self) -> bool:
        return self._now() == self._then

    def _now(self) -> list[Any]:
        attributes = map(getattr, self._owners, self._attributes, repeat(None))
        values = chain(attributes, map(dict.get, self._tables, self._keys), *self._containers)
        return [*map(id, values), *map(np.ndarray.tobytes, self._arrays)]

    def _parts(self, value: Any) -> list[Any]:
        """Watch what this object holds, and return it."""
        is_changing_module = isinstance(value, ModuleType) and value.__name__ in _CHANGING_MODULES
        if is_changing_module or isinstance(value, _CHANGING):
            label = getattr(value, "__name__", type(value).__name__)
            raise Untraceable(f"it uses `{label}`, which gives something else at each call")
        if isinstance(value, ModuleType) and _is_trusted(vars(value)):
            return []
        if isinstance(value, np.ndarray) and value.size <= MOST_WATCHED:
            self._arrays.append(value)
        names = self._names
        parts = [value.__self__] if isroutine(value) and hasattr(value, "__self__") else []
        if isinstance(value, nn.Module):  # torch's code reads these, such as a rate of dropout
            parts += filter(None, [torch_private.child_table(value), *torch_private.tensor_tables(value)])
            names = (names | {name for name in vars(value) if not name.startswith("_")}) - {"training"}
        if isinstance(value, tuple):
            parts += value
        elif isinstance(value, dict | list | set | deque):
            self._containers.append(value.values() if isinstance(value, dict) else value)
            parts += self._containers[-1]
        return parts + self._watch(value, _stored(value, names))

    def _watch(self, owner: Any, names: Iterable[str]) -> list[Any]:
        names = list(names)
        self._owners += [owner] * len(names)
        self._attributes += names
        return [getattr(owner, name, None) for name in names]


def _is_trusted(table: dict[str, Any]) -> bool:
    """Whether these are the globals of code that is known to compute from its arguments alone."""
    name = str(table.get("__name__")).partition(".")[0]
    return name in ("torch", "bisweep") or name in sys.stdlib_module_names or name.startswith("namedtuple_")


def _stored(value: Any, names: set[str]) -> set[str]:
    """Those of the names under which an object or its class stores data, as opposed to computing it."""
    is_class = isinstance(value, type)
    found = set() if is_class else names & getattr(value, "__dict__", {}).keys()
    for table in map(vars, (value if is_class else type(value)).__mro__):
        of_class = ((name, table[name]) for name in names & table.keys())
        found |= {name for name, x in of_class if ismemberdescriptor(x) or not hasattr(x, "__get__")}
    return found


def _cells(codes: Iterable[CodeType]) -> list[Any]:
    """The closures' variables. A frame does not lead to its function, so the collector is asked."""
    made_in_the_call = {id(inner) for code in codes for inner in code.co_consts}
    closures = [x for x in codes if set(x.co_freevars) - {"__class__"} and id(x) not in made_in_the_call]
    functions = [x for x in gc.get_referrers(*closures) if isinstance(x, FunctionType)] if closures else []
    return [cell for function in functions for cell in function.__closure__ or ()]
