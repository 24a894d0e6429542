"""A user's functions of one configuration, lifted to packs and checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bisweep.errors import ObjectiveError
from bisweep.methods.core.autograd import AutogradObjective, differentiate
from bisweep.methods.core.shapes import Shape, flatten, shape_of, unflatten


@dataclass(frozen=True)
class UserFunction:
    """Calls `function`, and names it in whatever goes wrong."""

    role: str
    function: Callable[..., Any]

    def __call__(self, *arguments: Any, dictionary: bool = False) -> Any:
        try:
            result = self.function(*arguments)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise self.error(f"raised {type(error).__name__}: {error}") from error
        if dictionary and not isinstance(result, Mapping):
            raise self.error(f"must return a dictionary of tensors, not {type(result).__name__}")
        for each in result.values() if dictionary else [result]:
            if not isinstance(each, Tensor):
                raise self.error(f"must return a tensor, not {type(each).__name__}")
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
        value = function(unflatten(v, v_shape), unflatten(theta, theta_shape), *([chosen] if rows else []))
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
        given = unflatten(v, v_shape)
        expected, projected = shape_of(given), function(given, dictionary=isinstance(given, Mapping))
        if shape_of(projected) != expected:
            raise function.error(f"must keep v's shape {expected}, but gave {shape_of(projected)}")
        return flatten(projected, v_shape)

    return lambda v: torch.stack([one(row) for row in v])


def _depends_on(function: UserFunction, value: Tensor, theta: Tensor) -> bool:
    if not value.requires_grad:
        return False
    return differentiate(function.label, value, theta, retain_graph=True, allow_unused=True)[0] is not None
