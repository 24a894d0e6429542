"""Runs one method on one problem, with tensors in the user's own shapes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from bisweep.errors import UsageError
from bisweep.methods.core.autograd import AutogradObjective
from bisweep.methods.core.kinks import absolute_values, has_kink
from bisweep.methods.core.meter import Meter
from bisweep.methods.core.method import Method
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.shapes import (
    ModuleShape,
    Shape,
    Variable,
    flatten,
    pieces,
    shape_of,
    trainable,
    unflatten,
)
from bisweep.methods.core.state import State
from bisweep.methods.core.support import kink_refusal, refusal, refuse
from bisweep.settings import Spec


@dataclass(frozen=True)
class Result:
    """Where `solve` has got to: `v` and `theta` after so many `steps` and `oracle_calls`."""

    #: Each is a tensor, a dictionary of tensors or a module, as its start was.
    v: Any
    theta: Any
    #: These count from the very start, across resumed calls.
    steps: int
    #: Whether v or θ has stopped being finite.
    diverged: bool
    oracle_calls: Meter
    #: What `solve` needs to go on from here.
    state: State | None = field(default=None, repr=False, compare=False)
    method: Method | None = field(default=None, repr=False, compare=False)
    total_steps: int = field(default=0, repr=False, compare=False)

    @property
    def log(self) -> dict[str, float]:
        """The method's own figures about the last step."""
        return {name: float(figure) for name, figure in self.state.log.items()} if self.state else {}


def solve(
    method: Method,
    problem: Problem,
    v0: Variable | None = None,
    theta0: Variable | None = None,
    steps: int | None = None,
    seed: int | None = None,
    *,
    resume: Result | None = None,
    callback: Callable[[Result], Any] | None = None,
    total_steps: int | None = None,
) -> Result:
    """Run one method on one problem, with no task, Ray or MLflow.

    Args:
        method: A method with its settings, such as `METHODS["bome"](outer_lr=0.1)`.
        problem: f and g, usually from `Problem.from_functions`.
        v0: The start of v: a tensor, a dictionary of tensors or a module. It is left unchanged.
        theta0: The same for θ.
        steps: How many outer steps to take.
        seed: Fixes the batches.
        resume: An earlier result, in place of `v0` and `theta0`, to go on as if undisturbed.
        callback: Gets the result so far after each step, and ends the run by returning True.
        total_steps: The steps that a schedule spans; by default those of the first call.
    """
    if not isinstance(method, Method):
        raise UsageError(f"method must be a method with its settings, like METHODS['bome'](), not {method!r}")
    if resume is not None:
        _check_resume(resume, method, seed, given_start=v0 is not None or theta0 is not None)
        v0, theta0 = resume.v, resume.theta
    v_shape, theta_shape = _shapes(v0, theta0)
    steps, done = _count("steps", steps), resume.steps if resume else 0
    usual_total = resume.total_steps if resume else steps
    total = _count("total_steps", usual_total if total_steps is None else total_steps)
    if method.schedule == "cosine" and done + steps > total:
        raise UsageError(
            f"the cosine schedule ends after {total} steps, but this call would reach step {done + steps}: "
            "give the first call total_steps"
        )

    meter = replace(resume.oracle_calls) if resume else Meter()
    v, theta = (
        flatten(start, shape).detach().clone()[None]
        for start, shape in ((v0, v_shape), (theta0, theta_shape))
    )
    problem = meter.watch(_checked(method, problem.shaped(v_shape, theta_shape), v, theta))
    pack = method.stack([method], like=theta)
    earlier = resume and resume.state
    state = earlier.update(v=v, theta=theta) if earlier else pack.start(problem, v, theta, seed or 0)

    def result() -> Result:
        reached = _as_given(state.v[0], v_shape), _as_given(state.theta[0], theta_shape)
        diverged = bool(state.diverged())
        return Result(*reached, state.step, diverged, replace(meter), state, method, total)

    for _ in range(steps):
        state = pack.advance(problem, state.with_progress(min(state.step / max(total, 1), 1.0)))
        if callback and _is_true(callback(result())):
            break
    return result()


def _checked(method: Method, problem: Problem, v: Tensor, theta: Tensor) -> Problem:
    """The problem, if the method honours its parts. The first evaluation of g is also searched for a kink."""
    refuse(method, refusal(method, problem, v, theta))
    if type(g := problem.inner) is not AutogradObjective:
        return problem
    is_first = True

    def watched(v: Tensor, theta: Tensor, rows: Tensor | slice) -> Tensor:
        nonlocal is_first
        value = g.function(v, theta, rows)
        if is_first and absolute_values(value) and has_kink(lambda x, y: g.function(x, y, rows), v, theta):
            refuse(method, kink_refusal(method))
        is_first = False
        return value

    return replace(problem, inner=AutogradObjective(watched, g.rows, g.chosen, g.label))


def _as_given(flat: Tensor, shape: Shape) -> Variable:
    flat = flat.clone()
    return shape.apart(pieces(flat, shape)) if isinstance(shape, ModuleShape) else unflatten(flat, shape)


def _shapes(v0: Any, theta0: Any) -> list[Any]:
    tensors: dict[str, Any] = {}
    for name, start in (("v0", v0), ("theta0", theta0)):
        if isinstance(start, nn.Module) and not (start := trainable(start)):
            raise UsageError(f"the module {name} has no parameter that requires a gradient")
        is_dictionary = isinstance(start, Mapping) and len(start) > 0
        tensors |= {f"{name}[{key!r}]": start[key] for key in start} if is_dictionary else {name: start}
    for name, start in tensors.items():
        if not (isinstance(start, Tensor) and start.is_floating_point()):
            found = start.dtype if isinstance(start, Tensor) else type(start).__name__
            raise UsageError(f"{name} must be a floating-point tensor, not {found}")
    (first, a), *others = tensors.items()
    for name, b in others:
        if (a.dtype, a.device) != (b.dtype, b.device):
            raise UsageError(
                f"{first} ({a.dtype} on {a.device}) and {name} ({b.dtype} on {b.device}) must agree"
            )
    return [shape_of(v0), shape_of(theta0)]


def _check_resume(resume: Any, method: Method, seed: int | None, given_start: bool) -> None:
    if not isinstance(resume, Result) or resume.state is None or resume.method is None:
        raise UsageError(f"resume must be a result of solve, not {type(resume).__name__}")
    if given_start:
        raise UsageError("give either v0 and theta0, or resume: an earlier result holds its own v and theta")
    if type(resume.method).__qualname__ != type(method).__qualname__:
        raise UsageError(
            f"{type(method).__name__} cannot resume a result of {type(resume.method).__name__}: "
            "start it from that result's v and theta"
        )
    if seed not in (None, resume.state.seed):
        raise UsageError(f"the result to resume has the seed {resume.state.seed}, not {seed}")


def _count(name: str, value: Any) -> int:
    return int(Spec(name, int, None, bounds={"at_least": 0}).check(value))


def _is_true(answer: Any) -> bool:
    """Whether a callback asked to stop. Another value, such as the count from `write`, does not."""
    return getattr(answer, "dtype", type(answer)) in (bool, torch.bool) and bool(answer)
