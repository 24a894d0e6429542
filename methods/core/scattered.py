"""A direction in v that is zero outside a few columns, as a batch's is when v has an entry for each row."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, TypeGuard

import torch
from torch import Tensor

from bisweep.torch_private import tree_map_only

#: With fewer entries than this, a pass over all of them costs less than avoiding it.
LEAST_ENTRIES = 50_000


class Scattered(Tensor):
    """A tensor stored as its nonzero columns. Sums and `move_v` use those; anything else sees it whole."""

    full_shape: torch.Size
    #: Distinct indices, and `[P, len(columns)]` entries.
    columns: Tensor
    entries: Tensor

    def __new__(cls, shape: torch.Size, columns: Tensor, entries: Tensor) -> "Scattered":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=entries.dtype, device=entries.device)
        self.full_shape, self.columns, self.entries = shape, columns, entries
        return self

    @cached_property
    def full(self) -> Tensor:
        return self.entries.new_zeros(self.full_shape).index_copy_(1, self.columns, self.entries)

    def __add__(self, other: Any) -> Tensor:
        return self._plus(other, 1)

    def __sub__(self, other: Any) -> Tensor:
        return self._plus(other, -1)

    def _plus(self, other: Any, sign: int) -> Tensor:
        if is_scattered(self) and is_scattered(other) and other.full_shape == self.full_shape:
            if not self.columns.numel():
                entries = other.entries if sign > 0 else -other.entries
                return Scattered(self.full_shape, other.columns, entries)
            if other.columns is self.columns:
                return Scattered(self.full_shape, self.columns, self.entries.add(other.entries, alpha=sign))
        return self.full.add(other, alpha=sign)

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.full, (args, kwargs or {}))
        return function(*args, **kwargs)

    # For callers inside torch, which the hook above does not see.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def is_scattered(tensor: Any) -> TypeGuard[Scattered]:
    """Whether the tensor is still stored sparsely. It is not once its dense form has been handed out."""
    return isinstance(tensor, Scattered) and "full" not in tensor.__dict__


def scattered(like: Tensor, columns: Tensor, entries: Tensor) -> Tensor:
    """Shaped like `like`, with these `[P, len(columns)]` entries, and zero elsewhere."""
    if like.numel() < LEAST_ENTRIES:
        return torch.zeros_like(like).index_copy_(1, columns, entries)
    return Scattered(like.shape, columns, entries)


def nothing(like: Tensor) -> Tensor:
    """Zeros that cost no pass over memory."""
    if like.numel() < LEAST_ENTRIES:
        return like.new_zeros(()).expand_as(like)
    return Scattered(like.shape, *_empty(like.shape[0], like.dtype, like.device))


@cache
def _empty(pack: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.empty(0, dtype=torch.int64, device=device), torch.empty(pack, 0, dtype=dtype, device=device)
