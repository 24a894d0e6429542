"""Solves a small constrained inner problem exactly, with SciPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from bisweep.tasks.constrained.instances import Instance

#: How far above its least value g may be, and still count as minimised.
TIE = 1e-9


class Response(NamedTuple):
    theta: list[float]
    #: The least violation that any θ has at this v. It is 0 where the inner problem is feasible.
    infeasibility: float
    evaluations: int


def response(instance: Instance, v: list[float]) -> Response:
    """θ*(v): of the minimisers of g, the best for f. Where no θ is feasible, c is relaxed until one is."""
    from scipy.optimize import minimize  # slow to import, and needed by this task alone

    (size, low, high), evaluations = instance.theta, 0
    if not np.isfinite(v).all():
        return Response([np.nan] * size, np.nan, 0)

    def least(function: Callable, start: np.ndarray, slack: Callable, bounds: list) -> np.ndarray:
        nonlocal evaluations
        # Scaled, since the solver's tolerance is absolute.
        scale, constraint = max(1, abs(function(start))), {"type": "ineq", "fun": slack}
        found = minimize(
            lambda x: function(x) / scale,
            start,
            method="SLSQP",
            jac="3-point",
            bounds=bounds,
            constraints=constraint,
            tol=1e-13,
        )
        evaluations += found.nfev
        return found.x

    def c(theta: np.ndarray) -> np.ndarray:
        return np.array([0.0, *instance.constraints(v, theta)])

    def f(theta: np.ndarray) -> float:
        return float(instance.outer(torch.tensor(v, dtype=torch.float64), torch.tensor(theta)))

    box, centre = [(low, high)] * size, np.full(size, (low + high) / 2)
    # The last entry is a bound on every constraint.
    nearest = least(
        lambda x: x[-1], np.append(centre, c(centre).max()), lambda x: x[-1] - c(x[:-1]), [*box, (0, None)]
    )[:-1]
    relaxed = c(nearest).max()
    best = least(lambda theta: instance.inner(v, theta), nearest, lambda theta: relaxed + TIE - c(theta), box)

    def slack(theta: np.ndarray) -> np.ndarray:
        return TIE + np.append(relaxed - c(theta), instance.inner(v, best) - instance.inner(v, theta))

    kindest = least(f, best, slack, box)
    theta = kindest if slack(kindest).min() > -TIE and f(kindest) < f(best) else best
    return Response(theta.tolist(), float(relaxed), evaluations)
