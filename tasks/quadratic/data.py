"""Random rows whose mean has exactly the spectrum that was asked for, and the answer that follows."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from bisweep.tasks.quadratic.objective import AllSquares

#: The smallest eigenvalue of f's curvature, and of g's in v. The largest is 1.
FLATTEST = 0.1


def random_rows(
    rows: int, v_size: int, theta_size: int, flattest: float, coupling: float, generator: Generator
) -> Tensor:
    """A table for `Squares`.

    The mean's Hessian in θ has eigenvalues from `flattest` to 1, spaced geometrically, and every singular
    value of its mixed derivative is `coupling`.
    """
    hessian = _with_spectrum(theta_size, flattest, generator)
    mixed = coupling * _orthonormal(theta_size, v_size, generator)
    # The first term keeps the whole matrix positive definite, so that Φ is strongly convex.
    in_v = mixed.T @ torch.linalg.solve(hessian, mixed) + _with_spectrum(v_size, FLATTEST, generator)
    moments = torch.cat([torch.cat([in_v, mixed.T], dim=1), torch.cat([mixed, hessian], dim=1)])
    white = _orthonormal(rows, v_size + theta_size, generator) * rows**0.5
    p = white @ torch.linalg.cholesky(moments).T
    # f and g each have a centre of their own. Were they close, v could do well by ignoring θ*(v).
    centre, noise = (torch.randn(size, 1, generator=generator, dtype=torch.float64) for size in p.shape[::-1])
    return torch.cat([p, p @ centre + noise], dim=1)


@dataclass(frozen=True)
class Answer:
    """Φ(v) = f(v, θ*(v)) is a quadratic, with this curvature and minimiser."""

    curvature: Tensor
    best_v: Tensor

    @staticmethod
    def of(f: AllSquares, g: AllSquares) -> "Answer":
        size = g.v_size
        # (v, θ*(v), −1) = path · (v, −1).
        identity = torch.eye(len(g.moments), dtype=g.moments.dtype, device=g.moments.device)
        path = torch.cat([identity[:, :size], identity[:, -1:]], dim=1)
        path[size:-1] = -torch.linalg.solve(g.moments[size:-1, size:-1], g.moments[size:-1] @ path)
        moments = path.T @ f.moments @ path
        return Answer(moments[:-1, :-1], torch.linalg.solve(moments[:-1, :-1], moments[:-1, -1]))

    def hypergradient(self, v: Tensor) -> Tensor:
        return (v - self.best_v) @ self.curvature


def _orthonormal(rows: int, columns: int, generator: Generator) -> Tensor:
    """Uniformly random. Through Cholesky's factor, since the signs that QR picks differ between libraries."""
    normal = torch.randn(rows, columns, generator=generator, dtype=torch.float64)
    for _ in range(2):  # the second pass removes the rounding of the first
        root = torch.linalg.cholesky(normal.T @ normal, upper=True)
        normal = torch.linalg.solve_triangular(root, normal, upper=True, left=False)
    return normal


def _with_spectrum(size: int, flattest: float, generator: Generator) -> Tensor:
    basis = _orthonormal(size, size, generator)
    return basis * flattest ** torch.linspace(0, 1, size, dtype=torch.float64) @ basis.T
