"""Arithmetic on packs: `[P, n]` tensors with one configuration a row. No row ever affects another."""

import torch
from torch import Tensor

#: A float setting: a number as the user gives it, a `[P, 1]` column inside a pack.
PerRow = float | Tensor

_PIECE = 2**16


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of each row of `a` with that row of `b`, as `[P, 1]`."""
    if a.is_cpu and a.shape[1] > _PIECE:
        # In pieces, the products never leave the cache. BLAS's dot is as quick, but far less exact.
        pieces = zip(a.split(_PIECE, dim=1), b.split(_PIECE, dim=1), strict=True)
        return torch.stack([(x * y).sum(dim=1) for x, y in pieces], dim=1).sum(dim=1, keepdim=True)
    return (a * b).sum(dim=1, keepdim=True)


def add_scaled(x: Tensor, scale: PerRow, y: Tensor) -> Tensor:
    """`x + scale * y`, in one pass over memory. `scale` is a number, or a `[P, 1]` column."""
    return torch.addcmul(x, scale, y) if isinstance(scale, Tensor) else torch.add(x, y, alpha=scale)


def sub_scaled(x: Tensor, scale: PerRow, y: Tensor) -> Tensor:
    """`x - scale * y`, in one pass over memory, as in `add_scaled`."""
    return torch.addcmul(x, scale, y, value=-1) if isinstance(scale, Tensor) else torch.sub(x, y, alpha=scale)


def ratio_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0.0, numerator / denominator)


def norm(x: Tensor) -> Tensor:
    """Each row's norm, `[P, 1]`. It is scaled first, so that the squares of its entries stay in range."""
    largest = x.abs().amax(dim=1, keepdim=True)
    scaled = ratio_or_zero(x, largest)
    return largest * dot(scaled, scaled).sqrt()


def unit(x: Tensor) -> Tensor:
    """Each row over its norm. A row of zeros stays as it is."""
    return ratio_or_zero(x, norm(x))
