"""A mean of rank-one quadratics in x = (v, θ), with every derivative in closed form."""

from functools import cached_property

import torch
from torch import Tensor

from bisweep.methods import Objective, Point, dot


class Squares(Objective):
    """mean ½(⟨p_i, x⟩ − y_i)². Each row of `table` holds p_i, and then y_i."""

    def __init__(self, table: Tensor, v_size: int) -> None:
        self.table, self.v_size, self.rows = table, v_size, len(table)

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return _Point(self, v, theta)

    def batch(self, rows: Tensor) -> Objective:
        return Squares(self.table.index_select(0, rows.to(self.table.device)), self.v_size)

    def times(self, x: Tensor, first: int = 0, last: int | None = None) -> Tensor:
        """x times the rows `first` to `last` of the matrix of second moments, mean (p_i, y_i)(p_i, y_i)ᵀ."""
        return (x @ self.table[:, first:last].T).div_(self.rows) @ self.table


class AllSquares(Squares):
    """The whole of the data, whose second moments are worth computing once."""

    def __init__(self, table: Tensor, v_size: int) -> None:
        super().__init__(table, v_size)
        self.moments = table.T @ table / len(table)

    def times(self, x: Tensor, first: int = 0, last: int | None = None) -> Tensor:
        return x @ self.moments[first:last]


class _Point(Point):
    def __init__(self, objective: Squares, v: Tensor, theta: Tensor) -> None:
        self._objective, self._v, self._theta = objective, v, theta
        self._last_product: tuple[Tensor, Tensor] | None = None

    @property
    def value(self) -> Tensor:
        return dot(self._x, self._gradient) / 2

    @property
    def grad_v(self) -> Tensor:
        return self._gradient[:, : self._objective.v_size]

    @property
    def grad_theta(self) -> Tensor:
        return self._gradient[:, self._objective.v_size : -1]

    def hvp(self, u: Tensor) -> Tensor:
        return self._product(u)[:, self._objective.v_size : -1]

    def mixed(self, u: Tensor) -> Tensor:
        return self._product(u)[:, : self._objective.v_size]

    @cached_property
    def _x(self) -> Tensor:
        return torch.cat([self._v, self._theta, self._v.new_full((len(self._v), 1), -1)], dim=1)

    @cached_property
    def _gradient(self) -> Tensor:
        return self._objective.times(self._x)

    def _product(self, u: Tensor) -> Tensor:
        if self._last_product is None or self._last_product[0] is not u:
            self._last_product = (u, self._objective.times(u, self._objective.v_size, -1))
        return self._last_product[1]
