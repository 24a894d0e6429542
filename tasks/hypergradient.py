"""The true hypergradient ∇Φ(v), where Φ(v) = f(v, θ*(v)), for any problem whose g is strongly convex in θ."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bisweep.methods import Objective, Problem, dot, setting
from bisweep.methods.core.linear import conjugate_gradients
from bisweep.tasks.base import Scores, Task
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.retraining import Retraining

_NEWTON_STEPS, _SOLVER_STEPS, _HALVINGS = 50, 2000, 30


@dataclass(frozen=True)
class ConvexTask(Task):
    """A task whose g is strongly convex in θ. Add `hypergradient_scores` to `validate` and `test`."""

    # Keyword-only, so that a subclass can add fields that have no default.
    _: KW_ONLY
    hypergradient_norm: bool = setting(False, "also score final runs by the true ‖∇Φ(v)‖², by an exact solve")

    def retraining(self) -> Sequence[Retraining]:
        """A solve, unless the task has no held-out rows on which a retrained θ could be scored."""
        is_held_out = self.criterion.startswith("val2_")
        return [Retraining("lbfgs", passes=1000, tolerance=1e-5)] if is_held_out else ()

    def hypergradient_scores(self, learner: Any) -> Scores:
        """‖∇Φ‖² at the `learner`'s v, if it is a final run and the task's setting asks for that."""
        is_own = isinstance(learner, BilevelLearner) and not learner.is_retrained
        if not (self.hypergradient_norm and learner.pack.final and is_own):
            return {}
        state = learner.state
        # From the θ* of the last score, a few Newton steps suffice.
        start = _MINIMISERS.get(learner, state.theta)
        theta = minimise(learner.unmetered.inner, state.v, start.nan_to_num())
        _MINIMISERS[learner] = theta
        return {"hypergradient_norm": hypergradient_norm(learner.unmetered, state.v, theta)}


_MINIMISERS: WeakKeyDictionary[BilevelLearner, Tensor] = WeakKeyDictionary()


@torch.no_grad()
def hypergradient_norm(problem: Problem, v: Tensor, best_theta: Tensor) -> Tensor:
    """`[P]`: ‖v − project(v − ∇Φ)‖², which is ‖∇Φ‖² where v is free; NaN where H could not be inverted."""
    f, g = problem.outer.at(v, best_theta), problem.inner.at(v, best_theta)
    u = conjugate_gradients(g.hvp, f.grad_theta, _SOLVER_STEPS, _tolerance(v))
    residual = g.hvp(u) - f.grad_theta
    solved = dot(residual, residual) <= _tolerance(v) * dot(f.grad_theta, f.grad_theta)
    gradient = f.grad_v - g.mixed(u)
    moved = v - gradient
    projected = problem.project(moved)
    # Not v − projected throughout, which would round a small gradient away.
    step = torch.where(projected == moved, gradient, v - projected).double()
    return torch.where(solved, dot(step, step), torch.nan)[:, 0]


@torch.no_grad()
def minimise(inner: Objective, v: Tensor, theta: Tensor) -> Tensor:
    """θ*(v) by Newton's method, to rounding; NaN in the rows where it was not found."""
    for _ in range(_NEWTON_STEPS):
        g = inner.at(v, theta)
        step = conjugate_gradients(g.hvp, g.grad_theta, _SOLVER_STEPS, tolerance=0.01)
        small = dot(step, step) <= _tolerance(v) ** 2 * dot(theta, theta).clamp(min=1)
        # Near θ*, g's values differ by rounding alone.
        allowed = g.value + 8 * torch.finfo(v.dtype).eps * g.value.abs()
        for _ in range(_HALVINGS):
            lowers = inner.at(v, theta - step).value <= allowed
            worse = ~lowers & ~small & step.isfinite().all(1, keepdim=True)
            if not worse.any():
                break
            step = torch.where(worse, step / 2, step)
        theta = theta - step
        if (small | ~theta.isfinite().all(1, keepdim=True)).all():
            break
    return torch.where(small, theta, torch.nan)


def _tolerance(like: Tensor) -> float:
    return float(torch.finfo(like.dtype).eps ** 0.5)
