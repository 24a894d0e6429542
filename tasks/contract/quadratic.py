"""A small strongly convex problem with a known answer, on which methods are checked."""

import math

import torch
from torch import Tensor

from bisweep.methods import Objective, Point, Problem, dot

_ROWS, _V_SIZE, _THETA_SIZE = 60, 2, 3
_SIZE = _V_SIZE + _THETA_SIZE
_RIDGE = 0.5


class Quadratic:
    """g = mean(½(a_i·θ − b_i·v − c_i)²) + ¼‖θ‖²; f = mean(½‖θ − t_i‖²) + ¼‖v − 1‖².

    Batches are noisy in every derivative of g. f's own term in v makes the optimum depend on the scale of the
    hypergradient's implicit part, and not only on its sign.
    """

    def __init__(self, device: str = "cpu") -> None:
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float64)

        a = normal(_ROWS, _THETA_SIZE)
        b = a @ a.new_tensor([[1.5, 0.5], [-0.5, 1.5], [0.5, 0.5]]) + 0.5 * normal(_ROWS, _V_SIZE)
        c, t = 0.5 * normal(_ROWS), a.new_tensor([-2.0, 1.0, -1.0]) + 0.5 * normal(_ROWS, _THETA_SIZE)
        self.v0, self.theta0 = a.new_ones(_V_SIZE, device=device), a.new_zeros(_THETA_SIZE, device=device)
        self.problem = Problem(_Quadratics(_outer(t).to(device)), _Quadratics(_inner(a, b, c).to(device)))

        hessian = a.T @ a / _ROWS + _RIDGE * torch.eye(_THETA_SIZE)
        self._slope, self._offset = (torch.linalg.solve(hessian, a.T @ side / _ROWS) for side in (b, c))
        self._target = t.mean(dim=0)
        curvature = self._slope.T @ self._slope + _RIDGE * torch.eye(_V_SIZE)
        self.best_v = -torch.linalg.solve(curvature, self.hypergradient(a.new_zeros(_V_SIZE)))

    def best_theta(self, v: Tensor) -> Tensor:
        return self._slope @ v + self._offset

    def hypergradient(self, v: Tensor) -> Tensor:
        return _RIDGE * (v - 1) + self._slope.T @ (self.best_theta(v) - self._target)


def _outer(t: Tensor) -> Tensor:
    # Each row's residuals, as multiples of (v, θ, 1).
    v = math.sqrt(_RIDGE) * torch.cat([torch.eye(_V_SIZE, _SIZE), -t.new_ones(_V_SIZE, 1)], dim=1)
    theta = torch.cat([torch.eye(_SIZE)[_V_SIZE:].expand(_ROWS, -1, -1), -t[:, :, None]], dim=2)
    return v.T @ v + theta.mT @ theta


def _inner(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    residual = torch.cat([-b, a, -c[:, None]], dim=1)[:, None]
    return residual.mT @ residual + a.new_tensor([0] * _V_SIZE + [_RIDGE] * _THETA_SIZE + [0]).diag()


class _Quadratics(Objective):
    """mean ½ xᵀ M_i x, where x = (v, θ, 1)."""

    def __init__(self, matrices: Tensor) -> None:
        self.matrices, self.rows, self.mean = matrices, len(matrices), matrices.mean(dim=0)

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return _Point(self.mean, torch.cat([v, theta, torch.ones_like(v[:, :1])], dim=1))

    def batch(self, rows: Tensor) -> Objective:
        return _Quadratics(self.matrices[rows])


class _Point(Point):
    def __init__(self, matrix: Tensor, x: Tensor) -> None:
        self._matrix, self._x, self._gradient = matrix, x, x @ matrix

    @property
    def value(self) -> Tensor:
        return dot(self._x, self._gradient) / 2

    @property
    def grad_v(self) -> Tensor:
        return self._gradient[:, :_V_SIZE].contiguous()

    @property
    def grad_theta(self) -> Tensor:
        return self._gradient[:, _V_SIZE:_SIZE].contiguous()

    def hvp(self, u: Tensor) -> Tensor:
        return u @ self._matrix[_V_SIZE:_SIZE, _V_SIZE:_SIZE]

    def mixed(self, u: Tensor) -> Tensor:
        return u @ self._matrix[_V_SIZE:_SIZE, :_V_SIZE]
