"""Counts oracle calls, so that methods can be given equal work."""

from dataclasses import dataclass

from torch import Tensor

from bisweep.methods.core.objective import Objective, Point
from bisweep.methods.core.problem import Problem


@dataclass
class Meter:
    """Data rows touched by one configuration's gradients, Hessian products and mixed products.

    A point's gradient counts once, whether its part in v, in θ or both is read. Values are free.
    """

    gradient: int = 0
    hessian: int = 0
    mixed: int = 0

    @property
    def total(self) -> int:
        return self.gradient + self.hessian + self.mixed

    def watch(self, problem: Problem) -> Problem:
        """The `problem` with its calls counted here."""
        return problem.with_objectives(_Metered(problem.outer, self), _Metered(problem.inner, self))


class _Metered(Objective):
    def __init__(self, objective: Objective, meter: Meter) -> None:
        self._objective = objective
        self._meter = meter
        self.rows = objective.rows

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return _MeteredPoint(self._objective.at(v, theta), self._meter, self.rows)

    def batch(self, rows: Tensor) -> Objective:
        return _Metered(self._objective.batch(rows), self._meter)


class _MeteredPoint(Point):
    def __init__(self, point: Point, meter: Meter, rows: int) -> None:
        self._point = point
        self._meter = meter
        self._rows = rows
        self._unpaid_gradient = rows

    @property
    def value(self) -> Tensor:
        return self._point.value

    @property
    def grad_v(self) -> Tensor:
        self._pay_for_gradient()
        return self._point.grad_v

    @property
    def grad_theta(self) -> Tensor:
        self._pay_for_gradient()
        return self._point.grad_theta

    def hvp(self, u: Tensor) -> Tensor:
        self._meter.hessian += self._rows
        return self._point.hvp(u)

    def mixed(self, u: Tensor) -> Tensor:
        self._meter.mixed += self._rows
        return self._point.mixed(u)

    def expect_products(self) -> None:
        self._point.expect_products()

    def _pay_for_gradient(self) -> None:
        self._meter.gradient += self._unpaid_gradient
        self._unpaid_gradient = 0
