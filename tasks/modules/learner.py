"""The learner of a task made of modules."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bisweep.errors import ObjectiveError, UsageError
from bisweep.methods import Objective, Problem, Settings, StochasticMethod
from bisweep.methods.core.functions import lift_parts
from bisweep.methods.core.problem import PARTS
from bisweep.methods.core.shapes import ModuleShape
from bisweep.tasks.base import Pack
from bisweep.tasks.bilevel import RECORDED_ROWS, BilevelLearner
from bisweep.tasks.modules.batches import Request, requests
from bisweep.tasks.modules.blame import blaming
from bisweep.tasks.modules.feed import Feed
from bisweep.tasks.modules.objective import ModuleObjective, Step
from bisweep.tasks.modules.randomness import key_of, seeded
from bisweep.tasks.modules.rehearsal import Forecast, rehearse
from bisweep.tasks.modules.workbench import Workbench, workbench
from bisweep.tasks.retraining import Baseline

if TYPE_CHECKING:
    from bisweep.tasks.modules.task import ModuleTask


@dataclass(frozen=True)
class Draws:
    """Which rows each step of one method uses."""

    task: "ModuleTask"
    method: Settings
    seed: int
    #: The split and size of f, and of g.
    splits: tuple[str, str]
    rows: tuple[int, int]

    def narrow(self, problem: Problem, step: int) -> Problem:
        """The problem for one step: with `step_rows`, one batch of f and one of g."""
        task = self.task
        if not task.step_rows or (isinstance(self.method, StochasticMethod) and not task.paired_rows):
            return problem
        keys = (key_of(self.seed, step, task.paired_rows or name) for name in ("f", "g"))
        outer, inner = (
            objective.sample(task.step_rows, torch.Generator().manual_seed(key))
            for objective, key in zip((problem.outer, problem.inner), keys, strict=True)
        )
        return replace(problem, outer=outer, inner=inner)

    def forecasts(self, first: int) -> Iterator[Forecast]:
        return rehearse(self.method, self.rows, self.seed, first, self.narrow)

    def batches(self, first: int) -> Iterator[list[Request]]:
        """For each step, those that it keeps in memory."""
        chunk_rows = self.task.chunk_rows
        for step, forecast in enumerate(self.forecasts(first), first):
            drawn: list[Request] = []
            for role, chosen in forecast.draws:
                split, rows = self.splits[role == "inner"], self.rows[role == "inner"]
                if chosen is not None or rows <= chunk_rows:
                    drawn += requests(split, rows if chosen is None else chosen, chunk_rows, self.seed, step)
            yield drawn


class ModuleLearner(BilevelLearner):
    """`problem` is f and g over all their rows, with the dropout and augmentation of the coming step."""

    def __init__(self, task: "ModuleTask", pack: Pack) -> None:
        self.task = task
        self.bench = bench = workbench(task, pack.seed, pack.device)
        self.feed = Feed(bench.reader, task.loader_workers)
        #: Running statistics and the like, each with a row for every configuration.
        self.buffers = bench.buffers(len(pack.rows))
        method = pack.rows[0]
        self._losses = (
            bench.losses["outer"],
            bench.losses[method.loss if isinstance(method, Baseline) else "inner"],
        )
        splits = self._losses[0].split, self._losses[1].split
        rows = bench.reader.rows(splits[0]), bench.reader.rows(splits[1])
        if task.paired_rows and rows[0] != rows[1]:
            raise UsageError(
                f"paired_rows needs as many rows in 'val1' as in 'train', not {rows[0]} and {rows[1]}"
            )
        self._draws = Draws(task, method, pack.seed, splits, rows)
        self._forecasts = self._draws.forecasts(0)

        problem = Problem(*self._objectives(Step(pack.seed, 0, self.feed, self.buffers)))
        # A setting may have a part's name.
        if parts := {name: getattr(task, name) for name in PARTS if callable(getattr(task, name))}:
            problem = replace(problem, **lift_parts(parts, *map(ModuleShape, bench.networks.modules)))
        if task.overrides("project"):
            problem = replace(problem, project=partial(_project, bench))
        super().__init__(pack, problem, *bench.networks.start())
        self.rows_per_pass = bench.reader.rows("train")

    def advance(self) -> None:
        number, forecast = self.state.step, next(self._forecasts)
        if any(map(self.feed.wants, self._draws.splits)):
            self.feed.begin(number, self._draws.batches)
        step = self._step()
        step.moves_at = (self._losses[1], self.state.theta) if self.buffers else None
        outer, inner = self._objectives(step)
        outer.forecast, inner.forecast = iter(forecast.needs["outer"]), iter(forecast.needs["inner"])
        self._pose(self._draws.narrow(Problem(outer, inner), number))
        super().advance()
        if step.moves_at:  # the method never evaluated g at its θ
            step.moves_at = (self._losses[1], self.state.theta)
            batch = inner.sample(self.task.step_rows or self.task.chunk_rows, self.state.generator())
            _ = batch.at(self.state.v, self.state.theta).value
        self.buffers = step.moved or self.buffers
        self._pose_whole()

    def save(self, row: int) -> dict[str, Any]:
        return super().save(row) | {"buffers": [each[row].to("cpu", copy=True) for each in self.buffers]}

    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        super().load(rows)
        saved = zip(*(row.get("buffers", ()) for row in rows), strict=True)
        self.buffers = [torch.stack(each).to(self.pack.device) for each in saved]
        self._forecasts = self._draws.forecasts(self.state.step)
        self._pose_whole()

    def learned(self, row: int) -> dict[str, Any]:
        networks = self.bench.networks
        named = {
            "v": networks.v.parameters(self.state.v[row]),
            "theta": networks.theta.parameters(self.state.theta[row]),
        }
        return {
            key: {name: x.to("cpu", copy=True) for name, x in each.items()} for key, each in named.items()
        }

    @contextmanager
    def modules(self, row: int) -> Iterator[tuple[nn.Module, nn.Module]]:
        """v and θ as they are scored: in evaluation mode, holding a copy of one configuration's values."""
        networks, task = self.bench.networks, self.task
        values = networks.unflatten(self.state.v[row].clone(), self.state.theta[row].clone())
        parameters = [nn.Parameter(each) for each in values]
        v, theta = networks.modules
        with networks.holding(parameters, [each[row] for each in self.buffers], training=False):
            if task.overrides("refit"):
                with (
                    blaming(task.label("refit")),
                    seeded(self.pack.seed, self.pack.device),
                    torch.enable_grad(),
                ):
                    theta = task.refit(v, theta)
                if not isinstance(theta, nn.Module):
                    raise ObjectiveError(
                        f"{task.label('refit')} must return a module, not {type(theta).__name__}"
                    )
            with torch.no_grad():
                yield v.eval(), theta.eval()

    def _step(self) -> Step:
        return Step(self.pack.seed, self.state.step, self.feed, self.buffers)

    def _objectives(self, step: Step) -> tuple[ModuleObjective, ModuleObjective]:
        (outer, inner), rows = self._losses, self._draws.rows
        return ModuleObjective(step, outer, rows[0]), ModuleObjective(step, inner, rows[1])

    def _pose_whole(self) -> None:
        outer, inner = self._objectives(self._step())
        self.unmetered = replace(self.unmetered, outer=outer, inner=inner)
        self._pose(self.unmetered)

    @property
    def _recorded(self) -> dict[str, Objective]:
        """One chunk of each, under one key for the whole run."""
        if not self.pack.final:
            return {}
        objectives = self._objectives(Step(self.pack.seed, 0, self.feed, self.buffers))
        rows, generator = (
            min(RECORDED_ROWS, self.task.chunk_rows),
            torch.Generator().manual_seed(self.pack.seed),
        )
        return {name: each.sample(rows, generator) for name, each in zip("fg", objectives, strict=True)}

    def _pose(self, problem: Problem) -> None:
        self.problem = self.meter.watch(replace(self.problem, outer=problem.outer, inner=problem.inner))


@torch.no_grad()
def _project(bench: Workbench, v: Tensor) -> Tensor:
    flat, label, v = bench.networks.v, bench.task.label("project"), v.clone()
    for row in v:
        with flat.slots.filled(list(flat.parameters(row).values())), blaming(label):
            returned: Any = bench.task.project(flat.module)  # type: ignore[func-returns-value]
        if isinstance(returned, Tensor) and not returned.untyped_storage().data_ptr() == v.data_ptr():
            raise ObjectiveError(f"{label} must change v's parameters in place, as `clamp_` does")
    return v
