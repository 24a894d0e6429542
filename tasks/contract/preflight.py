"""Tries a user's task out before a sweep, so that a fault shows once, early, and never in silence."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product

import cloudpickle
import psutil
import torch
from torch import Tensor

from bisweep.errors import NeedsGpu
from bisweep.methods import Objective, ObjectiveError, Settings, UsageError
from bisweep.methods.core.support import kink_refusal
from bisweep.tasks.base import CPU, Pack, Preflight, Task, try_out
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.call_trace import curved_roles, trace_calls
from bisweep.tasks.contract.derivatives import Differences, Mismatch
from bisweep.tasks.contract.subjects import ModuleSubject, Subject
from bisweep.tasks.modules.cache import forget
from bisweep.tasks.modules.calls import cloned
from bisweep.tasks.modules.learner import ModuleLearner

ROLES = ("inner", "outer")
#: The check holds about so many float64 copies of θ.
COPIES = 30

_IF_MEANT = (
    "Look for .detach(), torch.no_grad(), a hook, a hand-written derivative or a checkpoint with "
    "use_reentrant=True. If it is meant to differ, set `exact_gradients = False` in the task's class."
)


@try_out.register(Task)
def _try_out(task: Task, methods: Mapping[str, Settings]) -> Preflight:
    # The CPU comes first, since a process that has used a GPU holds some of its memory for good.
    try:
        return _try_out_on(CPU, task, methods)
    except NeedsGpu:
        if not torch.cuda.is_available():
            raise
    found = _try_out_on(torch.device("cuda"), task, methods)
    forget()
    torch.cuda.empty_cache()
    return found


def _try_out_on(device: torch.device, task: Task, methods: Mapping[str, Settings]) -> Preflight:
    findings = _Findings()
    with findings.warning_of("the task could not be tried out before the sweep"):
        # BOME asks nothing of a problem's size, whereas another method's own limit could stop the checks.
        settings = task.configure("bome") if "bome" in task.methods() else next(iter(methods.values()))
        learner = task.learner(Pack([settings], device=device))
        if isinstance(learner, ModuleLearner):
            findings.check(ModuleSubject(task, learner), methods)
        elif isinstance(learner, BilevelLearner):
            findings.check(Subject(task, learner), methods)
    return Preflight(findings.refused, findings.warnings)


@dataclass
class _Findings:
    refused: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def check(self, subject: Subject, methods: Mapping[str, Settings]) -> None:
        task, problem = subject.task, subject.learner.unmetered
        rows = problem.outer.rows, problem.inner.rows

        def refuse_if(is_unable: Callable[[Settings], bool], reason: str) -> None:
            if unable := [name for name, method in methods.items() if is_unable(method)]:
                others = sorted(name for name in task.methods() if not is_unable(task.configure(name)))
                self.refused |= dict.fromkeys(unable, f"{reason}: {', '.join(others)}")

        subject.try_batches()
        if task.criterion not in (names := subject.score_names()):
            raise UsageError(
                f"{type(task).__name__} must give scores with {task.criterion!r} among them, not {names}"
            )
        self.refused |= subject.refused(methods)
        if subject.has_kink():
            self.refused |= {name: why for name, method in methods.items() if (why := kink_refusal(method))}
        for role in ROLES:
            is_curved = partial(_is_curved, role, rows)
            if fault := self._check_derivatives(subject, role, any(map(is_curved, methods.values()))):
                refuse_if(is_curved, f"it takes second derivatives, and {fault}. These methods take none")
        if not problem.parts() and not _has_gradient_in_v(subject):
            reason = "neither f nor the training of theta has a gradient in v"
            if not _training_depends_on_v(subject):
                raise ObjectiveError(
                    f"in {type(task).__name__}, {reason}, so no method can learn it. Use v in g."
                )
            refuse_if(partial(_differentiates_g_in_v, rows), f"{reason}. These methods need none")
        with self.warning_of("no model will be saved", Exception):
            if predictor := subject.predictor():
                # Not loaded again: in one process, that would replace the task's members with copies.
                cloudpickle.dumps(predictor)
                with torch.no_grad():
                    predictor.module(cloned(predictor.example))

    @contextmanager
    def warning_of(self, outcome: str, even: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """Turns an error into a warning. A `UsageError` stops the sweep, unless it is of the kind `even`."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UsageError) and not isinstance(error, even):
                raise
            cause = error if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            self.warnings.append(f"{outcome}: {cause}")

    def _check_derivatives(self, subject: Subject, role: str, curved: bool) -> str | None:
        """Raises for a wrong gradient, and returns what is wrong with the second derivatives."""
        state, objective, label = subject.learner.state, subject.sample(role), subject.label(role)
        point, fault = objective.at(state.v, state.theta), None
        _ = point.grad_theta
        try:
            _ = (point.hvp(state.theta), point.mixed(state.theta)) if curved else None
        except (ObjectiveError, NotImplementedError) as error:
            fault = str(error).rstrip(".") or f"{label} has none"
        if not subject.task.exact_gradients:
            return fault

        precision, differences = self._finest(subject, objective, label)
        with precision():
            if differences.repeats():
                first = differences.of_gradients()
            elif subject.must_repeat(objective):
                raise ObjectiveError(
                    f"{label} gives two values at one point. Draw its randomness from torch's global "
                    "generator, and keep what it changes in a module's buffers."
                )
            else:
                first = Mismatch("gradient", torch.nan, is_certain=False)
            second = differences.of_products() if curved and not (fault or first) else None
        if first and first.is_certain:
            raise ObjectiveError(f"for {label}, the {first}. {_IF_MEANT}")
        if second and second.is_certain:
            return f"for {label}, the {second}, as when a hand-written `backward` cannot be differentiated"
        if first or second:
            self.warnings.append(f"for {label}, the {first or second}")
        return fault

    def _finest(
        self, subject: Subject, objective: Objective, label: str
    ) -> tuple[Callable[[], AbstractContextManager], Differences]:
        """The differences and their context: in float64, if that fits and every operation has it."""
        v, theta, inexact = subject.learner.state.v, subject.learner.state.theta, subject.inexact()
        entries = subject.frozen_entries() + COPIES * (v.numel() + theta.numel())
        if 8 * entries < psutil.virtual_memory().available / 2:
            with suppress(Exception), subject.exact(True):
                differences = Differences(objective, v.double(), theta.double(), inexact)
                return partial(subject.exact, True), differences
        self.warnings.append(f"{label} cannot run in float64 here, so only a large error in it would show")
        with subject.exact(False):
            return partial(subject.exact, False), Differences(objective, v, theta, inexact)


def _is_curved(role: str, rows: tuple[int, int], method: Settings) -> bool:
    return role in curved_roles(method, rows)


def _differentiates_g_in_v(rows: tuple[int, int], method: Settings) -> bool:
    points = [needs for trace in islice(trace_calls(method, rows), 3) for needs in trace.needs["inner"]]
    return not points or any(x.grad_v or any("mixed" in names for names in x.products) for x in points)


def _has_gradient_in_v(subject: Subject) -> bool:
    """Whether f has a gradient in v, or g one that changes with θ, near the start or far from it."""
    vs, thetas = _around(subject.learner.state.v), _around(subject.learner.state.theta)
    for g, v in product(subject.batches("inner"), vs):
        near = g.at(v, thetas[0]).grad_v
        if any(not near.equal(g.at(v, theta).grad_v) for theta in thetas[1:]):
            return True
    return any(f.at(v, theta).grad_v.any() for f, v, theta in product(subject.batches("outer"), vs, thetas))


def _training_depends_on_v(subject: Subject) -> bool:
    theta, (start, *others) = _around(subject.learner.state.theta)[1], _around(subject.learner.state.v)
    g = subject.sample("inner")
    return any(not g.at(start, theta).grad_theta.equal(g.at(v, theta).grad_theta) for v in others)


def _around(start: Tensor) -> list[Tensor]:
    """The start, and points at growing distances from it."""
    shift = torch.randn(start.shape, generator=torch.Generator().manual_seed(0)).to(start)
    return [start + distance * shift for distance in (0, 0.03, 3)]
