"""How the preflight gets at a task: any task with a bilevel problem, or one that is made of modules."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from bisweep.methods import AutogradObjective, Objective, ObjectiveError, Settings
from bisweep.methods.core.kinks import has_kink
from bisweep.tasks.base import Predictor, Task
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.contract.float64 import in_float64
from bisweep.tasks.modules.batches import requests
from bisweep.tasks.modules.cache import PROBE_ROWS
from bisweep.tasks.modules.graph import SPLITS
from bisweep.tasks.modules.learner import Draws, ModuleLearner
from bisweep.tasks.modules.network import NetworkTask
from bisweep.tasks.modules.saving import saved_model
from bisweep.tasks.modules.scoring import score
from bisweep.tasks.modules.task import ModuleTask

#: A split is tried in batches of so many rows, up to a number of rows or of bytes of activations.
BATCH_ROWS, MOST_ROWS, MOST_BYTES = 64, 2048, 2**26


@dataclass
class Subject:
    """A task under test, with a learner of one configuration. A `role` is `inner` or `outer`."""

    task: Task
    learner: BilevelLearner

    def label(self, role: str) -> str:
        return f"{type(self.task).__name__}'s {role} objective"

    def sample(self, role: str) -> Objective:
        """The objective on the few rows on which its derivatives are checked."""
        return getattr(self.learner.unmetered, role).sample(BATCH_ROWS, self.learner.state.generator())

    def batches(self, role: str) -> Iterator[Objective]:
        """The objective on as many rows as can be afforded."""
        yield getattr(self.learner.unmetered, role)

    def try_batches(self) -> None:
        """Raises an error that names whatever fails on some rows."""

    def score_names(self) -> list[str]:
        return list(self.task.validate(self.learner))

    def refused(self, methods: Mapping[str, Settings]) -> dict[str, str]:
        """The reason for each method that cannot run, whatever the derivatives."""
        return self.learner.refused(methods)

    def has_kink(self) -> bool:
        """Whether g holds an absolute value of θ. Only autograd's graph can show that."""
        state, inner = self.learner.state, self.learner.unmetered.inner
        rows = torch.arange(min(inner.rows, BATCH_ROWS))
        return isinstance(inner, AutogradObjective) and has_kink(
            lambda v, theta: inner.function(v, theta, rows), state.v, state.theta
        )

    def must_repeat(self, objective: Objective) -> bool:
        """Whether two values at one point are a fault. Nothing seeds a plain function's random numbers."""
        return not isinstance(objective, AutogradObjective)

    @contextmanager
    def exact(self, widened: bool) -> Iterator[None]:
        """The context in which the gradients should be the slopes; in float64 if `widened`."""
        with in_float64() if widened else nullcontext():
            yield

    def inexact(self) -> dict[str, Tensor]:
        """Marks, for `v` and `theta`, the entries whose gradient is not meant to be the slope."""
        return {}

    def frozen_entries(self) -> int:
        return 0

    def predictor(self) -> Predictor | None:
        return self.task.predictor(self.learner, 0)


@dataclass
class ModuleSubject(Subject):
    learner: ModuleLearner

    def label(self, role: str) -> str:
        return self.learner.task.label(role)

    def sample(self, role: str) -> Objective:
        # Fewer where a row is dear, but enough for BatchNorm.
        whole, layers = getattr(self.learner.unmetered, role), self.learner.cache.networks.both.modules()
        normalises = any(hasattr(layer, "track_running_stats") for layer in layers)
        rows, count = self._affordable()
        is_dear = rows * count < BATCH_ROWS / 2
        rows = min(rows, 2 if is_dear and not normalises else PROBE_ROWS)
        return whole.batch(next(requests("", whole.rows, rows, 0, 0)).rows)

    def batches(self, role: str) -> Iterator[Objective]:
        return map(getattr(self.learner.unmetered, role).batch, self._rows(role))

    def try_batches(self) -> None:
        learner, v, theta = self.learner, self.learner.state.v, self.learner.state.theta

        def is_finite(role: str, rows: Tensor) -> bool:
            return bool(getattr(learner.unmetered, role).batch(rows).at(v, theta).value.isfinite().all())

        for role, split in SPLITS.items():
            # A batch that is all padding has no mean either, but it does no harm to other rows.
            doubtful = [rows for rows in self._rows(role) if not is_finite(role, rows)]
            sound = next((rows for rows in self._rows(role) if doubtful and is_finite(role, rows)), None)
            if any(sound is None or not is_finite(role, torch.cat([sound, rows])) for rows in doubtful):
                raise ObjectiveError(
                    f"{self.label(role)} is not finite at the start, on a batch of {split!r}. "
                    "Look for NaN in its rows."
                )
        if not all(map(torch.equal, (v[0], theta[0]), learner.starts.values())):
            raise ObjectiveError(f"{self.label('outer')} changes a parameter in place")
        if not learner.problem.project(v).isfinite().all():
            raise ObjectiveError(f"{self.label('project')} makes v₀ infinite or NaN")

    def score_names(self) -> list[str]:
        if type(self.task).validate not in (ModuleTask.validate, NetworkTask.validate):
            return super().score_names()
        rows, count = self._affordable()
        return [f"val2_{name}" for name in score(self.learner, "val2", rows, max(count, 2))]

    def refused(self, methods: Mapping[str, Settings]) -> dict[str, str]:
        """Adds the methods whose batches must pass whole, and are too large for that."""
        reasons = super().refused(methods)
        for name, method in methods.items():
            draws = Draws(self.learner.cache, method)
            try:
                for trace in islice(draws.traces(0), 3):
                    for role, chosen in trace.draws:
                        draws.passes(role).chunk_rows(draws.rows(role) if chosen is None else len(chosen))
            except ObjectiveError as error:
                reasons[name] = str(error)
        return reasons

    def has_kink(self) -> bool:
        cache, state = self.learner.cache, self.learner.state
        inner = cache.passes["inner"].loss
        return has_kink(lambda v, theta: cache.probe_at(inner, v[0], theta[0]), state.v, state.theta)

    def must_repeat(self, objective: Objective) -> bool:
        return True

    @contextmanager
    def exact(self, widened: bool) -> Iterator[None]:
        with self.learner.cache.networks.exact(widened), super().exact(widened):
            yield

    def inexact(self) -> dict[str, Tensor]:
        networks = self.learner.cache.networks
        return {"v": networks.v.inexact(), "theta": networks.theta.inexact()}

    def frozen_entries(self) -> int:
        return sum(tensor.numel() for tensor in self.learner.cache.networks.frozen())

    def predictor(self) -> Predictor | None:
        """The model. Unlike the task's own member, this raises the reason if there is none."""
        is_default = type(self.task).predictor is ModuleTask.predictor
        return saved_model(self.learner, 0) if is_default else super().predictor()

    def _rows(self, role: str) -> list[Tensor]:
        total, (rows, count) = getattr(self.learner.unmetered, role).rows, self._affordable()
        return [request.rows for request in islice(requests("", total, rows, 0, 0), count)]

    def _affordable(self) -> tuple[int, int]:
        """How many rows a batch has, and how many batches are tried."""
        activations = self.learner.cache.passes["inner"].activations
        affordable = min(MOST_ROWS, max(3, activations.most_rows(MOST_BYTES)))
        rows = min(BATCH_ROWS, self.learner.task.chunk_rows, affordable)
        return rows, affordable // rows
