"""The learner of a task made of modules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from bisweep.errors import ObjectiveError, UsageError
from bisweep.methods import Objective, Point, Problem, Settings, StochasticMethod
from bisweep.methods.core.functions import lift_parts
from bisweep.methods.core.problem import PARTS
from bisweep.methods.core.shapes import ModuleShape
from bisweep.tasks.base import Pack
from bisweep.tasks.bilevel import RECORDED_ROWS, BilevelLearner
from bisweep.tasks.call_trace import CallTrace, steady, trace_calls
from bisweep.tasks.lbfgs import Preconditioner
from bisweep.tasks.modules.batches import Feed, Request, requests
from bisweep.tasks.modules.cache import ModuleCache, module_cache
from bisweep.tasks.modules.calls import blaming, key_of, seeded
from bisweep.tasks.modules.graph import Loss
from bisweep.tasks.modules.members import Members
from bisweep.tasks.modules.objective import ModuleObjective, Step
from bisweep.tasks.modules.passes import Passes
from bisweep.tasks.modules.replayed import ReplayedModulePoint, why_not_replayed
from bisweep.tasks.retraining import Baseline, Retraining, method_of
from bisweep.tasks.tracing.replays import Replays


@dataclass(frozen=True)
class Draws:
    """Which rows each step of one method uses."""

    cache: ModuleCache
    method: Settings

    def passes(self, role: str) -> Passes:
        """The loss that serves as `outer` or `inner`. A control may train on f."""
        is_chosen = role == "inner" and isinstance(self.method, Baseline)
        return self.cache.passes[self.method.loss if is_chosen else role]  # type: ignore[attr-defined]

    def rows(self, role: str) -> int:
        return self.cache.reader.rows(self.passes(role).loss.split)

    def narrow(self, problem: Problem, step: int) -> Problem:
        """The problem for one step: with `step_rows`, one batch of f and one of g."""
        task = self.cache.task
        if not task.step_rows or (isinstance(self.method, StochasticMethod) and not task.paired_rows):
            return problem
        keys = (key_of(self.cache.seed, step, task.paired_rows or name) for name in ("f", "g"))
        outer, inner = (
            objective.sample(task.step_rows, torch.Generator().manual_seed(key))
            for objective, key in zip((problem.outer, problem.inner), keys, strict=True)
        )
        return problem.with_objectives(outer, inner)

    def traces(self, first: int) -> Iterator[CallTrace]:
        rows = self.rows("outer"), self.rows("inner")
        return trace_calls(self.method, rows, self.cache.seed, first, self.narrow)

    def batches(self, first: int) -> Iterator[list[Request]]:
        """Yields for each step the batches that it keeps in memory."""
        for step, trace in enumerate(self.traces(first), first):
            drawn: list[Request] = []
            for role, chosen in trace.draws:
                passes, rows = self.passes(role), self.rows(role) if chosen is None else len(chosen)
                if chosen is not None or rows <= self.cache.task.chunk_rows:
                    split, size = passes.loss.split, passes.chunk_rows(rows)
                    drawn += requests(split, rows if chosen is None else chosen, size, self.cache.seed, step)
            yield drawn


class ModuleLearner(BilevelLearner):
    """Trains a pack of a `ModuleTask`.

    `problem` is f and g over all their rows, with the dropout and augmentation of the coming step.
    """

    def __init__(self, task: Members, pack: Pack) -> None:
        self.task = task
        self.cache = cache = module_cache(task, pack.seed, pack.device)
        self.feed = Feed(cache.reader, task.loader_workers)
        #: Running statistics and the like, each with a row for every configuration.
        self.buffers = cache.buffers(len(pack.rows))
        #: By configuration, what the task's `retrain` gave to be scored as θ.
        self._fitted: dict[int, nn.Module] = {}
        self._draws = Draws(cache, method_of(pack.rows[0]))
        if task.paired_rows and (outer := self._draws.rows("outer")) != (inner := self._draws.rows("inner")):
            raise UsageError(
                f"paired_rows needs as many rows in 'val1' as in 'train', not {outer} and {inner}"
            )
        self._losses = [(self._draws.passes(role), self._draws.rows(role)) for role in ("outer", "inner")]
        self._replays: list[Replays] = []
        self._points: dict[Loss, Callable[..., Point]] = {}
        self._reasons: set[str] = set()
        self._traces = self._traces_from(0, pack)

        problem = Problem(*self._objectives(Step(pack.seed, 0, self.feed, self.buffers)))
        # A setting may have a part's name.
        if parts := {name: getattr(task, name) for name in PARTS if callable(getattr(task, name))}:
            problem = replace(problem, **lift_parts(parts, *map(ModuleShape, cache.networks.modules)))
        if task.overrides("project"):
            problem = replace(problem, project=partial(_project, cache))
        super().__init__(pack, problem, *self._starting_point())
        self.rows_per_pass = cache.reader.rows("train")

    def advance(self) -> None:
        number, trace, step = self.state.step, next(self._traces), self._step()
        outer, inner = self._objectives(step)
        if self.feed.wants(outer.loss.split) or self.feed.wants(inner.loss.split):
            self.feed.begin(number, self._draws.batches)
        step.trained, step.moves_at = inner.loss, self.state.theta if self.buffers else None
        step.replayed = self._points
        outer.expected, inner.expected = iter(trace.needs["outer"]), iter(trace.needs["inner"])
        self._pose(self._draws.narrow(self.problem.with_objectives(outer, inner), number))
        super().advance()
        if step.moves_at is not None:  # the method never evaluated g at its θ
            step.moves_at = self.state.theta
            batch = inner.sample(self.task.step_rows or self.task.chunk_rows, self.state.generator())
            _ = batch.at(self.state.v, self.state.theta).value
        self.buffers = step.moved or self.buffers
        self._pose_whole()

    def why_not_replayed(self) -> set[str]:
        return self._reasons.union(*(replays.reasons() for replays in self._replays))

    def _replayed(self, problem: Problem) -> Problem:
        """The same problem. Each step makes its own f and g, and gives them the replays."""
        assert self.pack.replaying
        for loss in (passes.loss for passes in self.cache.passes.values()):
            if reason := why_not_replayed(loss, self.pack.replaying.selective):
                self._reasons.add(f"{loss.label} runs plainly, since {reason}")
            else:
                self._replays.append(Replays(loss.label, self.pack.replaying, loss.replays))
                self._points[loss] = partial(ReplayedModulePoint, self._replays[-1])
        return problem

    def _traces_from(self, step: int, pack: Pack) -> Iterator[CallTrace]:
        return steady(self._draws.traces, step) if pack.replaying else self._draws.traces(step)

    def save(self, row: int) -> dict[str, Any]:
        return super().save(row) | {"buffers": [buffer[row].to("cpu", copy=True) for buffer in self.buffers]}

    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        super().load(rows)
        saved = zip(*(row.get("buffers", ()) for row in rows), strict=True)
        self.buffers = self.cache.networks.moving_among([torch.stack(x).to(self.pack.device) for x in saved])
        self._traces = self._traces_from(self.state.step, self.pack)
        self._pose_whole()

    def learned(self, row: int) -> dict[str, Any]:
        """The parameters and buffers of v and θ as they are scored, but for the frozen ones, by name."""

        def state_of(module: nn.Module) -> dict[str, Tensor]:
            parameters = module.named_parameters(remove_duplicate=False)
            named = [*parameters, *module.named_buffers(remove_duplicate=False)]
            return {name: x.detach().to("cpu", copy=True) for name, x in named if id(x) not in frozen}

        frozen = set(map(id, self.cache.networks.frozen()))
        with self.modules(row) as (v, theta):
            return {"v": state_of(v), "theta": state_of(theta)}

    def dataset(self, split: str) -> Any:
        """The data set of this split, as the pack's seed makes it."""
        return self.cache.reader.dataset(split)

    @contextmanager
    def modules(self, row: int) -> Iterator[tuple[nn.Module, nn.Module]]:
        """v and θ as they are scored: in evaluation mode, holding a copy of one configuration's values."""
        with self._holding(row, training=False) as (v, theta):
            if self.is_retrained and self.task.overrides("retrain"):
                theta = self._fitted.get(row, theta)
            elif self.task.overrides("refit"):
                theta = self._fit("refit", v, theta)
            with torch.no_grad():
                yield v.eval(), theta.eval()

    @contextmanager
    def _holding(self, row: int, training: bool) -> Iterator[tuple[nn.Module, nn.Module]]:
        networks = self.cache.networks
        values = networks.unflatten(self.state.v[row].clone(), self.state.theta[row].clone())
        buffers = [buffer[row] for buffer in self.buffers]
        with networks.holding([nn.Parameter(tensor) for tensor in values], buffers, training):
            yield networks.v.module, networks.theta.module

    def _fit(self, member: str, v: nn.Module, theta: nn.Module, *more: Any) -> nn.Module:
        """The module that the task's `refit` or `retrain` gives."""
        label = self.task.label(member)
        with blaming(label), seeded(self.pack.seed, self.pack.device), torch.enable_grad():
            fitted = getattr(self.task, member)(v, theta, *more)
        if fitted is None and member == "retrain":
            return theta
        if not isinstance(fitted, nn.Module):
            raise ObjectiveError(f"{label} must return a module, not {type(fitted).__name__}")
        return fitted

    def _restarted(self, pack: Pack) -> Self:
        learner, networks = copy(self), self.cache.networks
        ModuleLearner.__init__(learner, self.task, pack)
        # The running statistics of v's module are a part of what was learned.
        in_v, finite = set(map(id, networks.v.module.buffers())), self.state.v.isfinite().all(dim=1)
        for own, learned, start in zip(networks.moving.tensors, self.buffers, learner.buffers, strict=True):
            if id(own) in in_v:
                start[finite] = learned[finite]
        return learner

    def _train(self, recipe: Retraining, precondition: Preconditioner | None) -> None:
        if recipe.optimizer != "task":
            return super()._train(recipe, precondition)
        self.meter.gradient += round(recipe.passes * self.rows_per_pass)
        if not self.task.overrides("retrain"):  # its `refit` trains θ whenever it is scored
            return None
        networks, trained = self.cache.networks, self.state.theta.clone()
        for row in range(len(trained)):
            with self._holding(row, self.task.training_mode) as (v, theta):
                v.requires_grad_(False).eval()
                fitted = self._fit("retrain", v, theta, self.dataset("train"), self.pack.seed)
                if fitted is not theta:
                    self._fitted[row] = fitted
                trained[row] = torch.cat([x.detach().reshape(-1) for x in networks.theta.slots.read()])
                for buffer, moved in zip(self.buffers, networks.moving.read(), strict=True):
                    buffer[row] = moved.detach()
        self.state = self.state.update(theta=trained)
        return None

    def _starting_point(self) -> tuple[Tensor, Tensor]:
        """v₀ and θ₀, flat."""
        return self.cache.networks.start()

    def _step(self) -> Step:
        return Step(self.pack.seed, self.state.step, self.feed, self.buffers)

    def _objectives(self, step: Step) -> tuple[ModuleObjective, ModuleObjective]:
        outer, inner = self._losses
        return ModuleObjective(step, *outer), ModuleObjective(step, *inner)

    def _pose_whole(self) -> None:
        self.unmetered = self.unmetered.with_objectives(*self._objectives(self._step()))
        self._pose(self.unmetered)

    @property
    def _recorded(self) -> dict[str, Objective]:
        """A final run's f and g: one chunk of each, under one key for the whole run."""
        if not self.pack.final:
            return {}
        objectives = self._objectives(Step(self.pack.seed, 0, self.feed, self.buffers))
        rows = min(RECORDED_ROWS, self.task.chunk_rows)
        generator = torch.Generator().manual_seed(self.pack.seed)
        return {name: whole.sample(rows, generator) for name, whole in zip("fg", objectives, strict=True)}

    def _pose(self, problem: Problem) -> None:
        self.problem = self.meter.watch(self.problem.with_objectives(problem.outer, problem.inner))


@torch.no_grad()
def _project(cache: ModuleCache, v: Tensor) -> Tensor:
    flat, label, v = cache.networks.v, cache.task.label("project"), v.clone()
    for config in v:
        with flat.slots.filled(list(flat.parameters(config).values())), blaming(label):
            returned: Any = cache.task.project(flat.module)  # type: ignore[func-returns-value]
        if isinstance(returned, Tensor) and returned.untyped_storage().data_ptr() != v.data_ptr():
            raise ObjectiveError(f"{label} must change v's parameters in place, as `clamp_` does")
    return v
