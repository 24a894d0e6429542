"""Runs a user's code in float64, whatever types it asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bisweep.tasks.modules.kernels import uncompiled
from bisweep.torch_private import DispatchMode, works_in_place

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


@contextmanager
def in_float64() -> Iterator[None]:
    """Widens every operator's arguments. Losses and norm layers often call `.float()` themselves."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with uncompiled(), _Widening():
            yield
    finally:
        torch.set_default_dtype(default)


class _Widening(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A view must stay one of its base, and an operation in place must reach its target.
        kept = len(args) if func.is_view else int(works_in_place(func))
        options = {name: x if name == "out" else _widened(x) for name, x in (kwargs or {}).items()}
        return func(*args[:kept], *map(_widened, args[kept:]), **options)


def _widened(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.double() if argument.dtype in _NARROW else argument
    if isinstance(argument, list | tuple):
        return [_widened(item) for item in argument]
    return torch.float64 if isinstance(argument, torch.dtype) and argument in _NARROW else argument
