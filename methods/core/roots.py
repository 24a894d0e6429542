"""Norms and square roots whose derivatives hold at zero, where autograd's own are NaN.

Squared, a norm is smooth, and `norm() ** 2` gets the derivatives of a sum of squares. Not squared, it has a
kink at zero, and gets the derivative 0 there.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

#: What the root of 0 is taken to be. Its square is still a float32.
TINY = 1e-15
#: The slope through a root of 0 is about 1 / TINY, unless the root is squared afterwards.
STEEPEST = 1e7


class SafeRoots(TorchFunctionMode):
    """Within this context, torch's roots and Euclidean norms are the safe ones; with `of_abs`, `abs` too."""

    def __init__(self, of_abs: bool = False) -> None:
        super().__init__()
        self.was_used = False
        self._safe = _SAFE | (dict.fromkeys((torch.abs, Tensor.abs, Tensor.__abs__), _abs) if of_abs else {})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = self._safely(func, args, kwargs or {})
        self.was_used |= found is not None
        return func(*args, **(kwargs or {})) if found is None else found

    def _safely(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if func in self._safe and args and getattr(args[0], "dtype", None) in _TYPES:
            with suppress(TypeError):  # an argument that only torch's own takes
                return self._safe[func](*args, **{name: x for name, x in kwargs.items() if x is not None})
        return None


class _Listener(SafeRoots):
    takes_root_of_zero = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (found := self._safely(func, args, kwargs or {})) is not None and found.requires_grad:
            self.was_used = True
            self.takes_root_of_zero |= bool((found.abs() < 2 * TINY).any())
        return func(*args, **(kwargs or {}))


def needs_safe_roots(evaluate: Callable[[float], object], of_abs: bool = False) -> bool:
    """Whether a function differentiates a root of 0, at its start or with all its variables at 0.

    `evaluate` calls it with the variables times a factor. The safe roots are slower, so others do without.
    """
    listener = _Listener(of_abs)
    for factor in (1.0, 0.0):
        with suppress(Exception), torch.enable_grad(), listener:  # the real call will report a fault
            evaluate(factor)
        if listener.takes_root_of_zero or not listener.was_used:
            break
    return listener.takes_root_of_zero


class _Root(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(square: Tensor) -> Tensor:
        return square.sqrt().masked_fill(square == 0, TINY)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)
        ctx.save_for_forward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        square, root = ctx.saved_tensors
        slope = gradient / (2 * root)
        return slope.masked_fill((square == 0) & (slope.abs() > STEEPEST), 0)

    jvp = backward


def _root(square: Tensor) -> Tensor:
    return _Root.apply(square)


def _length(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _root(x.square().sum(dim, keepdim))


def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    return _length(x, dim, keepdim) if p in (2, "fro", None) else None


def _vector_norm(x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    return _norm(x, ord, dim, keepdim)


def _matrix_norm(x: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False) -> Tensor | None:
    return _length(x, dim, keepdim) if ord == "fro" else None


def _either_norm(x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    is_of_vectors = isinstance(dim, int) or (len(dim) if dim else x.dim()) == 1
    return _norm(x, ord, dim, keepdim) if ord != 2 or is_of_vectors else None


def _normalize(x: Tensor, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Tensor | None:
    return x / _length(x, dim, keepdim=True).clamp(min=eps) if p == 2 else None


def _cosine(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (x / _length(x, dim, True).clamp(min=eps) for x in torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def _distances(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor | None:
    return _norm(x1 - x2 + eps, p, -1, keepdim)


def _power(x: Tensor, exponent: Any) -> Tensor | None:
    return _root(x) if isinstance(exponent, float) and exponent == 0.5 else None


def _abs(x: Tensor) -> Tensor:
    return torch.where(x == 0, _root(x.square()), x.abs())


_TYPES = (torch.float32, torch.float64, torch.bfloat16)
_SAFE: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((torch.sqrt, Tensor.sqrt), _root),
    **dict.fromkeys((torch.pow, Tensor.pow, Tensor.__pow__), _power),
    **dict.fromkeys((torch.norm, Tensor.norm), _norm),
    **dict.fromkeys((torch.dist, Tensor.dist), lambda x, other, p=2: _norm(x - other, p)),
    **dict.fromkeys((torch.hypot, Tensor.hypot), lambda x, other: _root(x.square() + other.square())),
    **dict.fromkeys((torch.std, Tensor.std), lambda *args, **kwargs: _root(torch.var(*args, **kwargs))),
    torch.linalg.vector_norm: _vector_norm,
    torch.linalg.matrix_norm: _matrix_norm,
    torch.linalg.norm: _either_norm,
    functional.normalize: _normalize,
    functional.cosine_similarity: _cosine,
    functional.pairwise_distance: _distances,
}
