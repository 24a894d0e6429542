"""A user's functions of one configuration, lifted to packs and checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bisweep.errors import ObjectiveError
from bisweep.methods.core.autograd import AutogradObjective, differentiate

Shape = tuple[int, ...]


@dataclass(frozen=True)
class UserFunction:
    """Calls `function`, and names it in whatever goes wrong."""

    role: str
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Tensor:
        try:
            result = self.function(*arguments)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise self.error(f"raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Tensor):
            raise self.error(f"must return a tensor, not {type(result).__name__}")
        return result

    @property
    def label(self) -> str:
        return f"the {self.role} `{getattr(self.function, '__name__', self.function)}`"

    def error(self, cause: str) -> ObjectiveError:
        return ObjectiveError(f"{self.label} {cause}")


def lift_objective(
    function: UserFunction, rows: int | None, v_shape: Shape, theta_shape: Shape
) -> AutogradObjective:
    """With `rows`, the function takes the indices of a batch as a third argument."""
    checked = False

    def one(v: Tensor, theta: Tensor, chosen: Tensor | slice) -> Tensor:
        nonlocal checked
        theta = theta.reshape(theta_shape)
        value = function(v.reshape(v_shape), theta, *([chosen] if rows else []))
        if value.numel() != 1:
            raise function.error(f"must return a scalar, but returned shape {tuple(value.shape)}")
        if not checked and not _depends_on(function, value, theta):
            raise function.error("does not depend on theta (look for .detach(), .item() or torch.no_grad())")
        checked = True
        return value.reshape(())

    def pack(v: Tensor, theta: Tensor, chosen: Tensor | slice) -> Tensor:
        return torch.stack([one(*row, chosen) for row in zip(v, theta, strict=True)])

    return AutogradObjective(pack, rows or 1, label=function.label)


def lift_projection(function: UserFunction, v_shape: Shape) -> Callable[[Tensor], Tensor]:
    def one(v: Tensor) -> Tensor:
        projected = function(v)
        if projected.shape != v.shape:
            raise function.error(f"must keep v's shape {tuple(v.shape)}, but gave {tuple(projected.shape)}")
        return projected.reshape(-1)

    return lambda v: torch.stack([one(row.reshape(v_shape)) for row in v])


def _depends_on(function: UserFunction, value: Tensor, theta: Tensor) -> bool:
    if not value.requires_grad:
        return False
    return differentiate(function.label, value, theta, retain_graph=True, allow_unused=True)[0] is not None
