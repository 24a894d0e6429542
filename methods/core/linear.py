"""Solves H u = target from products with H."""

from collections.abc import Callable

import torch
from torch import Tensor

from bisweep.methods.core.rowwise import add_scaled, dot, ratio_or_zero, sub_scaled


def conjugate_gradients(
    times: Callable[[Tensor], Tensor], target: Tensor, steps: int, tolerance: float | None = None
) -> Tensor:
    """u after `steps` steps from 0. A `tolerance` (relative) ends them early, but waits on the device."""
    u, residual, direction = torch.zeros_like(target), target, target
    size = direction_size = dot(residual, residual)
    eps = torch.finfo(size.dtype).eps
    solved, steepest = size * (tolerance or eps) ** 2, torch.zeros_like(size)
    for _ in range(steps):
        product = times(direction)
        curvature = dot(direction, product)
        steepest = steepest.maximum(ratio_or_zero(curvature.abs(), direction_size))
        # Where H is singular, rounding leaves a trace of curvature, and dividing by it would blow u up.
        flat = curvature.abs() <= eps * steepest * direction_size
        length = torch.where(flat, 0.0, size / curvature)
        u = add_scaled(u, length, direction)
        residual = sub_scaled(residual, length, product)
        previous, size = size, dot(residual, residual)
        # A row with no residual or no curvature has stopped: a zero direction holds its u.
        stopped, kept = flat | (size <= solved), size / previous
        if tolerance and bool((stopped | size.isnan()).all()):
            break
        direction = torch.where(stopped, 0.0, add_scaled(residual, kept, direction))
        direction_size = torch.where(stopped, 0.0, size + kept**2 * direction_size)
    return u
