"""The toy problems' objectives in closed form. At this size a step costs its number of tensor operations."""

from functools import cached_property

import torch
from torch import Tensor

from bisweep.methods import Objective, Point, dot


class LeastSquares(Objective):
    """½ Σ_i weight_i · (⟨a_i, (v, θ)⟩ − b_i)², from one `(weight, a, b)` a term. Weights may be negative."""

    def __init__(self, terms: list[tuple[float, list[float], float]], v_size: int, like: Tensor) -> None:
        self.weights, self.matrix, self.targets = (like.new_tensor(part) for part in zip(*terms, strict=True))
        sizes = [v_size, self.matrix.shape[1] - v_size]
        hessian = self.matrix.T @ (self.weights[:, None] * self.matrix)
        self.slope_v, self.slope_theta = (-(self.weights * self.targets) @ self.matrix).split(sizes)
        (self.vv, self.v_theta), (self.theta_v, self.theta_theta) = (
            [block.contiguous() for block in rows.split(sizes, dim=1)] for rows in hessian.split(sizes)
        )

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return _LeastSquaresPoint(self, v, theta)


class _LeastSquaresPoint(Point):
    def __init__(self, objective: LeastSquares, v: Tensor, theta: Tensor) -> None:
        self._of, self._v, self._theta = objective, v, theta

    @cached_property
    def value(self) -> Tensor:
        residuals = torch.cat([self._v, self._theta], dim=1) @ self._of.matrix.T - self._of.targets
        return dot(self._of.weights * residuals, residuals) / 2

    @cached_property
    def grad_v(self) -> Tensor:
        return self._of.slope_v.addmm(self._v, self._of.vv).addmm(self._theta, self._of.theta_v)

    @cached_property
    def grad_theta(self) -> Tensor:
        return self._of.slope_theta.addmm(self._v, self._of.v_theta).addmm(self._theta, self._of.theta_theta)

    def hvp(self, u: Tensor) -> Tensor:
        return u @ self._of.theta_theta

    def mixed(self, u: Tensor) -> Tensor:
        return u @ self._of.theta_v


class DistanceToMixture(Objective):
    """‖θ − X·softmax(v)‖², where the columns of X are the rows of `corners`."""

    def __init__(self, corners: Tensor) -> None:
        self.corners = corners

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return _MixturePoint(self.corners, v, theta)


class _MixturePoint(Point):
    def __init__(self, corners: Tensor, v: Tensor, theta: Tensor) -> None:
        self._corners = corners
        self._weights = v.softmax(dim=1)
        self._mixture = self._weights @ corners
        self._residual = theta - self._mixture

    @cached_property
    def value(self) -> Tensor:
        return dot(self._residual, self._residual)

    @cached_property
    def grad_v(self) -> Tensor:
        return self.mixed(self._residual)

    @cached_property
    def grad_theta(self) -> Tensor:
        return self.hvp(self._residual)

    def hvp(self, u: Tensor) -> Tensor:
        return u + u

    def mixed(self, u: Tensor) -> Tensor:
        return 2 * self._weights * (dot(self._mixture, u) - u @ self._corners.T)
