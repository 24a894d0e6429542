"""The default objective: every derivative comes from autograd."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from bisweep.errors import ObjectiveError
from bisweep.methods.core.objective import Objective, Point

#: (v `[P, m]`, θ `[P, n]`, the indices of a batch or `slice(None)`) → values `[P]`.
PackFunction = Callable[[Tensor, Tensor, Tensor | slice], Tensor]
#: From u, shaped like a function's result, to the gradient of ⟨result, u⟩ in each argument.
PullBack = Callable[[Tensor], tuple[Tensor, ...]]


class AutogradObjective(Objective):
    """An objective whose derivatives all come from autograd.

    Configurations do not interact, so the gradient of their sum holds each one's own gradient.

    Args:
        function: From a pack's v and θ, and the indices of a batch, to a value for each configuration.
        rows: The number of data rows.
        chosen: In a batch, the indices of its rows.
        label: What to call the function in an error.
    """

    def __init__(
        self, function: PackFunction, rows: int = 1, chosen: Tensor | None = None, label: str = "an objective"
    ) -> None:
        self.function = function
        self.rows = rows
        self.chosen = chosen
        self.label = label

    def at(self, v: Tensor, theta: Tensor) -> Point:
        rows = slice(None) if self.chosen is None else self.chosen
        return AutogradPoint(lambda v, theta: self.function(v, theta, rows), v, theta, self.label)

    def batch(self, rows: Tensor) -> Objective:
        if self.rows == 1:
            return self
        chosen = rows if self.chosen is None else self.chosen[rows]
        return AutogradObjective(self.function, len(rows), chosen, self.label)


class AutogradPoint(Point):
    def __init__(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        v: Tensor,
        theta: Tensor,
        label: str = "an objective",
    ) -> None:
        self._function = function
        self._label = label
        self._leaves = (v.detach().requires_grad_(), theta.detach().requires_grad_())
        self._last_products: tuple[Tensor, tuple[Tensor, ...]] | None = None
        self._expects_products = False

    @property
    def value(self) -> Tensor:
        return self._values.detach().reshape(-1, 1)

    @property
    def grad_v(self) -> Tensor:
        return self._gradients[0]

    @property
    def grad_theta(self) -> Tensor:
        return self._differentiable_grad_theta.detach() if self._expects_products else self._gradients[1]

    def expect_products(self) -> None:
        self._expects_products = True  # one backward pass then serves the gradient and the products

    def hvp(self, u: Tensor) -> Tensor:
        return self._products(u)[1]

    def mixed(self, u: Tensor) -> Tensor:
        return self._products(u)[0]

    @cached_property
    def _values(self) -> Tensor:
        with torch.enable_grad():
            return self._function(*self._leaves)

    @cached_property
    def _gradients(self) -> tuple[Tensor, ...]:
        return _pull_back(self._label, self._values, self._leaves, torch.ones_like(self._values))

    @cached_property
    def _differentiable_grad_theta(self) -> Tensor:
        ones = torch.ones_like(self._values)
        return differentiate(self._label, self._values, self._leaves[1], ones, create_graph=True)[0]

    def _products(self, u: Tensor) -> tuple[Tensor, ...]:
        # One backward pass gives both J u and H u.
        if self._last_products is None or self._last_products[0] is not u:
            self._last_products = u, _pull_back(self._label, self._differentiable_grad_theta, self._leaves, u)
        return self._last_products[1]


def vjp(function: Callable[..., Tensor], *arguments: Tensor) -> tuple[Tensor, PullBack]:
    """The result of a part of the problem, and a function that multiplies a vector by its Jacobians.

    It is `torch.func.vjp` without that function's overhead, or its limits on what `function` may do.
    """
    leaves = tuple(argument.detach().requires_grad_() for argument in arguments)
    with torch.enable_grad():
        result = function(*leaves)
    return result.detach(), partial(_pull_back, "a part of the problem", result, leaves)


def _pull_back(label: str, output: Tensor, leaves: tuple[Tensor, ...], u: Tensor) -> tuple[Tensor, ...]:
    if not output.requires_grad:
        return tuple(torch.zeros_like(leaf) for leaf in leaves)
    return differentiate(label, output, leaves, u, retain_graph=True, materialize_grads=True)


def differentiate(label: str, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    """`torch.autograd.grad`, naming the objective if an operation in it has no derivative."""
    try:
        return torch.autograd.grad(*arguments, **options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ObjectiveError(f"{label} cannot be differentiated: {error}") from error
