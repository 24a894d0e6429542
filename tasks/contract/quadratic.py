"""A small strongly convex problem with a known answer, on which methods are checked."""

import torch
from torch import Tensor

from bisweep.methods import AutogradObjective, Problem, dot

_ROWS, _V_SIZE, _THETA_SIZE = 60, 2, 3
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
        self._a, self._b, self._c, self._t = (each.to(device) for each in (a, b, c, t))
        self.v0, self.theta0 = self._a.new_ones(_V_SIZE), self._a.new_zeros(_THETA_SIZE)
        self.problem = Problem(AutogradObjective(self._outer, _ROWS), AutogradObjective(self._inner, _ROWS))

        hessian = a.T @ a / _ROWS + _RIDGE * torch.eye(_THETA_SIZE)
        self._slope, self._offset = (torch.linalg.solve(hessian, a.T @ each / _ROWS) for each in (b, c))
        self._target = t.mean(dim=0)
        curvature = self._slope.T @ self._slope + _RIDGE * torch.eye(_V_SIZE)
        self.best_v = -torch.linalg.solve(curvature, self.hypergradient(a.new_zeros(_V_SIZE)))

    def best_theta(self, v: Tensor) -> Tensor:
        return self._slope @ v + self._offset

    def hypergradient(self, v: Tensor) -> Tensor:
        return _RIDGE * (v - 1) + self._slope.T @ (self.best_theta(v) - self._target)

    def _outer(self, v: Tensor, theta: Tensor, rows: Tensor | slice) -> Tensor:
        misses = (theta[:, None] - self._t[rows]).square().sum(dim=2)
        return (misses.mean(dim=1) + _RIDGE * dot(v - 1, v - 1)[:, 0]) / 2

    def _inner(self, v: Tensor, theta: Tensor, rows: Tensor | slice) -> Tensor:
        residuals = theta @ self._a[rows].T - v @ self._b[rows].T - self._c[rows]
        return (residuals.square().mean(dim=1) + _RIDGE * dot(theta, theta)[:, 0]) / 2
