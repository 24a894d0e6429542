"""The three directions along which the single-loop methods move θ, u ≈ H⁻¹f_θ and v."""

from typing import NamedTuple

from torch import Tensor

from bisweep.methods.core.objective import Point
from bisweep.methods.core.problem import Problem


class Directions(NamedTuple):
    theta: Tensor
    u: Tensor
    v: Tensor


def points(problem: Problem, v: Tensor, theta: Tensor) -> tuple[Point, Point]:
    """f and g at (v, θ)."""
    return problem.outer.at(v, theta), problem.inner.at(v, theta)


def directions(problem: Problem, theta: Tensor, u: Tensor, v: Tensor) -> Directions:
    """Dθ = g_θ, Du and Dv, all at one point."""
    f, g = points(problem, v, theta)
    return Directions(g.grad_theta, u_direction(f, g, u), v_direction(f, g, u))


def u_direction(f: Point, g: Point, u: Tensor) -> Tensor:
    """Du = H u − f_θ."""
    return g.hvp(u) - f.grad_theta


def v_direction(f: Point, g: Point, u: Tensor) -> Tensor:
    """Dv = f_v − J u."""
    return f.grad_v - g.mixed(u)
