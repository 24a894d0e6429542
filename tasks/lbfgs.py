"""L-BFGS for a pack. Each configuration has its own history and line search, and leaves when it is done."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bisweep.methods import Objective

#: From a pack's v and a gradient, an estimate of the inverse Hessian times that gradient.
Preconditioner = Callable[[Tensor, Tensor], Tensor]

HISTORY = 4
#: A step must lower g by this share of what its slope promises. It is cut by the factor until it does.
ARMIJO, BACKTRACKING, SHORTEST = 1e-4, 0.25, 1e-6


class _Pair(NamedTuple):
    """A step, the change of the gradient along it, and one over their product; or 0 to ignore them."""

    step: Tensor
    change: Tensor
    weight: Tensor


class Solution(NamedTuple):
    theta: Tensor
    #: How often g and its gradient were evaluated, on average over the configurations.
    evaluations: float


@torch.no_grad()
def lbfgs(
    inner: Objective,
    v: Tensor,
    theta: Tensor,
    tolerance: float,
    most_evaluations: int,
    precondition: Preconditioner | None = None,
) -> Solution:
    """Minimises g in θ, until it is expected to fall by less than `tolerance` times its value."""
    if precondition is None:  # the expected fall is then a rougher guess, and tends to be too small
        precondition, tolerance = (lambda v, gradient: gradient), tolerance / 100
    found, configs = theta.clone(), torch.arange(len(v), device=v.device)
    point, evaluations = inner.at(v, theta), len(v)
    gradient, value = point.grad_theta, point.value
    scale, length, pairs = torch.ones_like(value), torch.ones_like(value), list[_Pair]()
    for _ in range(most_evaluations - 1):
        direction = _direction(gradient, pairs, scale, v, precondition)
        slope = _dot(gradient, direction)
        # Written so that a NaN ends a configuration too. Without a history, the slope has no scale.
        enough = 2 * tolerance * value.abs() if len(pairs) > 1 else 0
        going = ((slope > enough) & (length > SHORTEST)).squeeze(1)
        if not going.all():
            found[configs] = theta
            kept = (configs, v, theta, value, gradient, scale, length, direction, slope)
            configs, v, theta, value, gradient, scale, length, direction, slope = (x[going] for x in kept)
            pairs = [_Pair(*(part[going] for part in pair)) for pair in pairs]
            if not len(configs):
                break

        step = -length * direction
        moved = theta + step
        point, evaluations = inner.at(v, moved), evaluations + len(v)
        change = point.grad_theta - gradient
        curvature = _dot(step, change)
        # A step that went too far still shows the curvature.
        usable = (curvature > 0) & curvature.isfinite()
        change = change if usable.all() else change.nan_to_num(0, 0, 0)
        pairs = [*pairs[1 - HISTORY :], _Pair(step, change, torch.where(usable, 1 / curvature, 0))]
        scale = torch.where(usable, curvature / _dot(change, precondition(v, change)), scale)

        accepted = point.value <= value - ARMIJO * length * slope
        length = torch.where(accepted, 1, length * BACKTRACKING)
        new, old = (moved, point.value, point.grad_theta), (theta, value, gradient)
        pick = (torch.where(accepted, *both) for both in zip(new, old, strict=True))
        theta, value, gradient = new if accepted.all() else pick
    found[configs] = theta
    return Solution(found, evaluations / len(found))


def _direction(
    gradient: Tensor, pairs: list[_Pair], scale: Tensor, v: Tensor, precondition: Preconditioner
) -> Tensor:
    """The inverse Hessian times the gradient, by the two-loop recursion."""
    direction, shares = gradient.clone(), []
    for pair in reversed(pairs):
        shares.append(pair.weight * _dot(pair.step, direction))
        direction.addcmul_(shares[-1], pair.change, value=-1)
    direction = scale * precondition(v, direction)
    for pair, share in zip(pairs, reversed(shares), strict=True):
        direction.addcmul_(share - pair.weight * _dot(pair.change, direction), pair.step)
    return direction


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Inner products, `[P, 1]`. On a long θ, BLAS beats an exact sum, and a direction need not be exact."""
    return a @ b.T if len(a) == 1 else (a * b).sum(dim=1, keepdim=True)
