"""Finds out before a sweep whether a method honours the optimisers that the search will ask of it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from bisweep.methods.core.method import Method, Unsupported
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.solve import solve
from bisweep.settings import Settings


def check_optimizers(method: Settings, axes: Mapping[str, Any]) -> None:
    """Raises `Unsupported` if a step ignores one that `axes` lists."""
    if not isinstance(method, Method):
        return
    for name in sorted(axes.keys() & {"outer_optimizer", "inner_optimizer"}):
        for value in axes[name].values:
            asked = replace(method, **{name: value})
            if value != "sgd" and (refusal := _refusal(asked)):
                raise refusal


def _refusal(method: Method) -> Unsupported | None:
    problem = Problem.from_functions(
        lambda v, theta: (theta + v).square().sum(), lambda v, theta: (theta - v).square().sum()
    )
    # Any other failure may only mean that the method was written for one task's shapes.
    with suppress(Exception):
        try:
            solve(method, problem, torch.zeros(2), torch.ones(2), steps=1)
        except Unsupported as refusal:
            return refusal
    return None
