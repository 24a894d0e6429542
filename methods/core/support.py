"""Finds out before any work what a method honours, by watching one step of it on a small problem.

A method declares nothing, so a variant is judged by what its own step does.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bisweep.errors import ObjectiveError
from bisweep.methods.core.autograd import AutogradObjective
from bisweep.methods.core.meter import Meter
from bisweep.methods.core.method import METHODS, Method, Unsupported
from bisweep.methods.core.problem import Problem
from bisweep.settings import Settings


class _SeenEnough(BaseException):
    """Ends a probe early, whatever errors the method catches."""


def check_optimizers(method: Settings, axes: Mapping[str, Any]) -> None:
    """Raise `Unsupported` if the method's step ignores an optimiser that `axes` lists."""
    for name in sorted(axes.keys() & {"outer_optimizer", "inner_optimizer"}):
        for value in set(axes[name].values) - {"sgd"}:
            if isinstance(method, Method):
                _probe(replace(method, **{name: value}), _small_problem())


def refusal(method: Settings, problem: Problem, v: Tensor, theta: Tensor) -> str | None:
    """Why the method cannot run on a problem with these optional parts, and which methods can; or None."""
    if not (parts := problem.parts()) or not isinstance(method, Method):
        return None
    # A prox that depends on v has a penalty, given or not, which the hypergradient must allow for.
    needed = [*parts, "penalty"] if "prox" in _parts_of_v(problem, v[:1], theta[:1]) else parts
    if not (reason := ignored(method, parts, needed, (v.shape[1], theta.shape[1]))):
        return None
    able = [name for name, other in _at_defaults().items() if not ignored(other, parts, needed)]
    advice = f"These methods can: {', '.join(able)}" if able else "No method can honour them all"
    return f"{reason}. {advice}"


def refuse(method: Method, reason: str | None) -> None:
    """Raise `Unsupported` if there is a `reason`."""
    if reason:
        name = vars(type(method)).get("name", type(method).__name__)  # a variant inherits its base's name
        raise Unsupported(f"{name} cannot run on this problem: {reason}")


def ignored(
    method: Method, parts: Collection[str], needed: Collection[str], sizes: tuple[int, int] = (2, 2)
) -> str | None:
    """What the method leaves unused of the `needed` parts, on a problem that has `parts`, in words."""
    if "prox" in parts and method.inner_optimizer == "adam":
        return "it cannot honour `prox` under inner_optimizer=adam, whose steps differ from entry to entry"
    unused = list(needed)

    def use(result: Tensor, *names: str) -> Tensor:
        unused[:] = [name for name in unused if name not in names]
        if not unused:
            raise _SeenEnough
        return result

    listeners: dict[str, Any] = {
        "penalty": lambda v, theta: use(theta.abs().sum(1, keepdim=True), "penalty"),
        # The derivative of the prox in v holds all that a hypergradient needs of the penalty.
        "prox": lambda v, theta, step: use(theta / 2, "prox", "penalty" if v.requires_grad else ""),
        "constraints": lambda v, theta: use(theta[:, :1], "constraints"),
        "start": lambda v: use(v[:, :1].expand(-1, sizes[1]), "start"),
        "rates": lambda v, k: use(v[:, :1].exp(), "rates"),
    }
    try:
        _probe(method, replace(_small_problem(), **{name: listeners[name] for name in parts}), sizes)
    except Unsupported as error:
        return str(error)
    except _SeenEnough:
        return None
    words = {name: f"`{name}`" if name in parts else "a `prox` that depends on v" for name in unused}
    return f"it cannot honour {' or '.join(words.values())}"


def kink_refusal(method: Settings) -> str | None:
    """Why the method cannot run where g holds an absolute value of θ, and what to write; or None."""
    if not isinstance(method, Method):
        return None
    meter = Meter()
    _probe(method, meter.watch(_small_problem()))
    if not (meter.hessian or meter.mixed or method.needs_smooth_g):
        return None
    parts = ("penalty", "prox")
    able = [name for name, other in _at_defaults().items() if not ignored(other, parts, parts)]
    return (
        "g takes an absolute value or a 1-norm of theta, and across that kink this method's hypergradient is "
        "wrong. Take the term out of g, and give it as `penalty` with its `prox`; bisweep.methods.L1 has "
        f"both. These methods can then run: {', '.join(able)}"
    )


def _probe(method: Method, problem: Problem, sizes: tuple[int, int] = (2, 2)) -> None:
    v, theta = torch.zeros(1, sizes[0]), torch.ones(1, sizes[1])
    pack = method.stack([method], like=theta)
    try:
        pack.advance(problem, pack.start(problem, v, theta))
    except Unsupported:
        raise
    except Exception:  # it may only mean that the method was written for one task
        return


def _small_problem() -> Problem:
    objective = AutogradObjective(lambda v, theta, rows: (theta - v[:, :1]).square().mean(dim=1))
    return Problem(objective, objective)


def _at_defaults() -> dict[str, Method]:
    kinds = sorted(METHODS.items())
    return {
        name: kind() for name, kind in kinds if None not in (spec.default for spec in kind.specs().values())
    }


def _parts_of_v(problem: Problem, v: Tensor, theta: Tensor) -> list[str]:
    """The parts that depend on v. Raises for one that hides this from autograd."""
    theta, found = theta.detach() + 1, []  # a start of 0 would stay 0 under any penalty
    others = {"prox": (theta, 0.01), "start": (), "rates": (0,)}
    for name in problem.parts():
        part, arguments = getattr(problem, name), others.get(name, (theta,))
        with torch.enable_grad():
            result = part(v.detach().requires_grad_(), *arguments)
        if result.requires_grad:
            found.append(name)
        elif not torch.allclose(result, part(v + 0.01, *arguments), rtol=0, atol=0, equal_nan=True):
            raise ObjectiveError(
                f"`{name}` depends on v, but has no derivative in it (look for .detach(), .item(), float(), "
                "state_dict() or torch.no_grad())"
            )
    return found
