"""Tries a user's task out before a sweep, so that a fault shows once, early, and never in silence."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import cast

import cloudpickle
import psutil
import torch

from bisweep.methods import AutogradObjective, Objective, ObjectiveError, Settings, UsageError
from bisweep.methods.core.kinks import has_kink
from bisweep.methods.core.support import kink_refusal
from bisweep.tasks.base import Pack, Predictor, Preflight, Task
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.contract.derivatives import Differences, Mismatch
from bisweep.tasks.contract.float64 import in_float64
from bisweep.tasks.modules.batches import map_tensors
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.modules.randomness import seeded
from bisweep.tasks.modules.rehearsal import rehearse
from bisweep.tasks.modules.saving import saved_model
from bisweep.tasks.modules.task import ModuleTask
from bisweep.tasks.modules.trying import sample, try_batches, try_scoring

ROLES = ("inner", "outer")
#: The rows on which any other task's derivatives are checked.
SAMPLE_ROWS = 64
#: The check holds about so many float64 copies of θ.
COPIES = 30

_IF_MEANT = (
    "Look for .detach(), torch.no_grad(), a hand-written derivative or a checkpoint with use_reentrant=True. "
    "If it is meant to differ, set `exact_gradients = False` in the task's class."
)


def try_out(task: Task, methods: Mapping[str, Settings]) -> Preflight:
    trial = _Trial(task)
    with trial.warning_of("the task could not be tried out before the sweep"):
        # BOME asks nothing of a problem's size, whereas another method's own limit could stop the trial.
        settings = task.configure("bome") if "bome" in task.methods() else next(iter(methods.values()))
        learner = task.learner(Pack([settings]))
        if isinstance(learner, BilevelLearner):
            trial.run(learner, methods)
    return Preflight(trial.refused, trial.warnings)


@dataclass
class _Trial:
    task: Task
    refused: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def run(self, learner: BilevelLearner, methods: Mapping[str, Settings]) -> None:
        if isinstance(learner, ModuleLearner):
            try_batches(learner)
            try_scoring(self.task, learner)
        elif self.task.criterion not in (scores := self.task.validate(learner)):
            raise UsageError(f"validate must give {self.task.criterion!r}, but gave {sorted(scores)}")
        self.refused |= learner.refused(methods)
        if _has_kink(learner):
            self.refused |= {name: why for name, method in methods.items() if (why := kink_refusal(method))}
        for role in ROLES:
            users = [name for name, method in methods.items() if role in _curved(method, learner)]
            if fault := self._check(learner, role, curved=bool(users)):
                known = self.task.methods()
                others = [name for name in known if role not in _curved(self.task.configure(name), learner)]
                reason = f"it takes second derivatives, and {fault}. These methods take none: "
                self.refused |= dict.fromkeys(users, reason + ", ".join(sorted(others)))
        with self.warning_of("no model will be saved", Exception):
            predictor = self.task.predictor(learner, 0)
            if predictor is None and type(self.task).predictor is ModuleTask.predictor:
                saved_model(cast(ModuleLearner, learner), 0)  # raises the reason
            _try_saving(predictor)

    @contextmanager
    def warning_of(self, outcome: str, even: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """A `UsageError` stops the sweep, unless it is of the kind `even`."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UsageError) and not isinstance(error, even):
                raise
            cause = error if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            self.warnings.append(f"{outcome}: {cause}")

    def _check(self, learner: BilevelLearner, role: str, curved: bool) -> str | None:
        """Raises for a wrong gradient, and returns what is wrong with the second derivatives."""
        v, theta = learner.state.v, learner.state.theta
        if isinstance(learner, ModuleLearner):
            objective, label = sample(learner, role), learner.task.label(role)
            is_strict = learner.task is self.task
        else:
            objective = getattr(learner.unmetered, role).sample(SAMPLE_ROWS, learner.state.generator())
            label = f"{type(self.task).__name__}'s {role} objective"
            is_strict = not isinstance(objective, AutogradObjective)

        point, fault = objective.at(v, theta), None
        _ = point.grad_theta
        try:
            _ = (point.hvp(theta), point.mixed(theta)) if curved else None
        except (ObjectiveError, NotImplementedError) as error:
            fault = str(error).rstrip(".") or f"{label} has none"
        if not self.task.exact_gradients:
            return fault

        precision, differences = self._finest(learner, objective, label)
        with precision():
            if differences.repeats():
                first = differences.of_gradients()
            elif is_strict:
                raise ObjectiveError(
                    f"{label} gives two values at one point. Draw its randomness from torch's global "
                    "generator, and keep what it changes in a module's buffers."
                )
            else:
                first = Mismatch("gradient", torch.nan, is_certain=False)
            second = differences.of_products() if curved and not (fault or first) else None
        if first and first.is_certain:
            if is_strict:
                raise ObjectiveError(f"for {label}, the {first}. {_IF_MEANT}")
            self.warnings.append(f"for {label}, the {first}. {_IF_MEANT}")
        elif second and second.is_certain:
            fault = f"for {label}, the {second}, as when a hand-written `backward` cannot be differentiated"
        elif first or second:
            self.warnings.append(f"for {label}, the {first or second}")
        return fault

    def _finest(
        self, learner: BilevelLearner, objective: Objective, label: str
    ) -> tuple[Callable[[], AbstractContextManager], Differences]:
        """float64, if it fits in memory and every operation has it."""
        v, theta = learner.state.v, learner.state.theta
        networks = learner.bench.networks if isinstance(learner, ModuleLearner) else None

        @contextmanager
        def precision() -> Iterator[None]:
            with networks.in_float64() if networks else nullcontext(), in_float64():
                yield

        fixed = {"v": networks.v.padding(), "theta": networks.theta.padding()} if networks else {}
        frozen = sum(each.numel() for each in networks.frozen()) if networks else 0
        if 8 * (frozen + COPIES * (v.numel() + theta.numel())) < psutil.virtual_memory().available / 2:
            with suppress(Exception), precision():
                return precision, Differences(objective, v.double(), theta.double(), fixed)
        self.warnings.append(f"{label} cannot run in float64 here, so only a large error in it would show")
        return nullcontext, Differences(objective, v, theta, fixed)


def _has_kink(learner: BilevelLearner) -> bool:
    """Whether g holds an absolute value of θ. Only autograd's graph can show that."""
    v, theta, inner = learner.state.v, learner.state.theta, learner.unmetered.inner
    if not isinstance(learner, ModuleLearner):
        rows = torch.arange(min(inner.rows, SAMPLE_ROWS))
        return isinstance(inner, AutogradObjective) and has_kink(
            lambda x, y: inner.function(x, y, rows), v, theta
        )
    task, networks, batch = learner.task, learner.bench.networks, learner.bench.probe("train").batch

    def g(v: torch.Tensor, theta: torch.Tensor) -> torch.Tensor:
        parameters, (v_module, theta_module) = networks.unflatten(v[0], theta[0]), networks.modules
        with networks.holding(parameters, networks.moving.tensors, task.training_mode), seeded(0):
            return task.inner(v_module, theta_module, task.features(v_module, batch))

    return has_kink(g, v, theta)


def _curved(method: Settings, learner: BilevelLearner) -> set[str]:
    """The objectives whose second derivatives the method takes."""
    rows = learner.unmetered.outer.rows, learner.unmetered.inner.rows
    forecasts = list(islice(rehearse(method, rows), 3))
    if not any(each.calls for each in forecasts):
        return {"inner"}  # nothing is known of it
    return {role for each in forecasts for role in ROLES if any(x.products for x in each.needs[role])}


def _try_saving(predictor: Predictor | None) -> None:
    if predictor is not None:
        # Not loaded again: in one process, that would replace the members of the task's class with copies.
        cloudpickle.dumps(predictor)
        with torch.no_grad():
            predictor.module(map_tensors(torch.clone, predictor.example))
