"""`run`: one configuration, in this process, with no Ray and no MLflow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bisweep.errors import UsageError
from bisweep.log import logger, note
from bisweep.orchestrator.commands.compiling import Work, choose
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.model.run import Run, Update
from bisweep.orchestrator.planning.overrides import (
    build_task,
    method_overrides,
    one_value,
    outranked_defaults,
)
from bisweep.orchestrator.planning.plan import choose_budget
from bisweep.orchestrator.planning.plugins import load_plugins
from bisweep.orchestrator.planning.preflight import try_out
from bisweep.orchestrator.planning.step_cost import StepCosts
from bisweep.orchestrator.training.devices import local_device, repeatably
from bisweep.orchestrator.training.failures import RUN_ERRORS, from_exception
from bisweep.orchestrator.training.loop import Training
from bisweep.orchestrator.training.setup import Setup
from bisweep.search_spaces import load_space
from bisweep.settings import Settings, Spec
from bisweep.tasks import TASKS, Task
from bisweep.watchdog import Watchdog

_SEED = Spec("seed", int, None, bounds={"at_least": 0, "below": 2**31})


@dataclass(frozen=True)
class Single:
    """One configuration that has passed the checks, with its task and its budget."""

    task: Task
    name: str
    method: Settings
    budget: Budget
    seed: int
    stall_seconds: float | None
    compile: str

    @staticmethod
    def create(task_name: str, name: str, options: Options, seed: int) -> "Single":
        load_plugins(options.plugins)
        task = build_task(TASKS[task_name], options.settings, {})
        kind = task.method(name)
        values = {
            key: one_value(kind.spec(key), given) for key, given in method_overrides(options.settings).items()
        }
        budget = choose_budget(task, options, load_space(type(task), "paper"))
        single = Single(
            task,
            name,
            task.configure(name, values),
            budget,
            int(_SEED.check(seed)),
            options.stall_seconds,
            options.compile,
        )
        for text in outranked_defaults(
            task, name, single.method, {*values, *task.method_defaults.get(name, {})}
        ):
            note(text)
        task.prepare()
        StepCosts(task, budget, single.method).check(single.method, [{}])
        found = try_out(task, {name: single.method})
        if found.refused:
            raise UsageError(f"{name} cannot run on {task.name}: {found.refused[name]}")
        for warning in found.warnings:
            logger.warning(warning)
        return single

    def new_run(self) -> Run:
        return Run("search", self.name, self.name, self.method.values(), self.seed)

    def training(self, device: torch.device, saved: dict[str, Any] | None = None) -> Training:
        replaying = choose(self.compile, self.task, self.budget, [Work(self.method)]).replaying
        setup = Setup(self.task, {self.name: type(self.method)}, self.budget, device, replaying=replaying)
        return Training(
            setup, [self.new_run()], [saved] if saved else [], watchdog=Watchdog(self.stall_seconds)
        )

    def follow(self, training: Training) -> Iterator[Run]:
        """The run as it stands at each point of its curves, and at its end."""
        run = self.new_run()
        for news in training.watchdog.guard(training.train()):
            for update in news:
                update.apply(run)
                if update.points or run.status != "unfinished":
                    yield run


def run(
    task: str,
    method: str,
    settings: Mapping[str, Any] | None = None,
    *,
    steps: int | None = None,
    cost: float | None = None,
    seconds: float | None = None,
    seed: int = 0,
    device: str = "auto",
    plugins: Sequence[str | Path] = (),
    stall_seconds: float | None = None,
    compile: str = "auto",
) -> dict[str, Any]:
    """Train one configuration in this process, and return the trial that `bisweep run --json` prints.

    Args:
        task: A name in `TASKS`.
        method: A name in `METHODS`.
        settings: Values in place of the task's defaults. A key like `task.noise` is the task's own setting.
        steps: The budget in outer steps; by default that of the task's space `paper`.
        cost: Or the budget in passes.
        seconds: Or the budget in seconds of training.
        seed: Fixes the split, the start and the batches.
        device: `auto`, `cpu` or `cuda`.
        plugins: Python files that register your own methods or tasks.
        stall_seconds: How long a step may take. By default that follows from the earlier steps.
        compile: `auto`, `always` or `never`: whether the oracles are traced and compiled.
    """
    options = Options(
        settings=settings or {},
        steps=steps,
        cost=cost,
        seconds=seconds,
        device=device,
        plugins=plugins,
        stall_seconds=stall_seconds,
        compile=compile,
    )
    single = Single.create(task, method, options, seed)
    latest, chosen = single.new_run(), local_device(device, single.task)
    try:
        for reached in repeatably(chosen, lambda: single.follow(single.training(chosen))):
            latest = reached
    except UsageError:
        raise
    except RUN_ERRORS as error:
        Update(latest.key, from_exception(error)).apply(latest)
    return latest.as_trial(task)
