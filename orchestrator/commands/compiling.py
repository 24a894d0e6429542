"""Decides whether the oracles are traced and compiled. One answer serves all of a sweep's methods.

It counts the planned oracle calls against the traces that they need. Preparing a trace and calling it both
take longer for a larger graph and on a slower machine, so the count at which it pays hardly varies.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bisweep.log import logger
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.search.protocol import expected_runs
from bisweep.orchestrator.training.devices import usable_cores
from bisweep.search_spaces.axes import Choices, Range
from bisweep.settings import Settings
from bisweep.tasks import ModuleTask, Task
from bisweep.tasks.base import CPU, Replaying
from bisweep.tasks.modules.cache import module_cache
from bisweep.tasks.tracing.backends import compiler

#: The calls of one trace that repay making it, and those that repay compiling it, about twice over.
CALLS_TO_TRACE, CALLS_TO_COMPILE = 250, 50_000
#: What is usual: the traces of one method, the runs in a pack, the sizes of a sweep's packs, and the plain
#: calls in a second.
TRACES, PACK, PACK_SIZES, CALLS_PER_SECOND = 3, 8, 3, 500


class Work(NamedTuple):
    """What is planned for one method."""

    method: Settings
    packs: float = 1
    #: The sizes of pack and batch among them. Each is compiled apart.
    shapes: float = 1


class Choice(NamedTuple):
    replaying: Replaying | None
    #: Why it is not compiled, if it is not.
    reason: str = ""


def choose(mode: str, task: Task, budget: Budget, planned: Sequence[Work], workers: int = 1) -> Choice:
    """How the steps are to run under `--compile MODE`."""
    if mode == "never":
        return Choice(None, "--compile is never")
    if mode == "always":
        # Without a compiler, only autograd over modules is slower than its own trace.
        traced = Replaying(compiled=False, selective=False) if isinstance(task, ModuleTask) else None
        return _compiled_or(traced, selective=False)
    if not isinstance(task, ModuleTask):
        return Choice(None, "--compile auto takes only tasks made of modules, since others gain little")
    packs = sum(work.packs for work in planned)
    calls = sum(work.packs * _calls(task, work.method, budget) for work in planned)
    if calls < CALLS_TO_TRACE * TRACES * packs:  # a worker traces anew for each seed
        return Choice(None, "the runs are too short to repay tracing")
    # While one worker compiles, the others wait for it.
    if calls / min(workers, packs) < CALLS_TO_COMPILE * TRACES * sum(work.shapes for work in planned):
        return Choice(Replaying(), "there is too little work to repay compiling")
    return _compiled_or(Replaying(), selective=True)


def choose_for(plan: Plan) -> Choice:
    """The choice for a new sweep, by the fewest searches that it may make."""
    planned, examples = [], plan.examples()
    for group, space in plan.spaces.items():
        trials, confirming, alone = expected_runs(plan, group, plan.spec.looks[0].searches)
        packed = trials + confirming
        packs = packed + alone if plan.budget.is_timed else math.ceil(packed / PACK) + alone
        axes = [axis for name, axis in space.axes.items() if name.endswith("batch_size")]
        batches = math.prod(
            packs if isinstance(axis, Range) else len(axis.values) if isinstance(axis, Choices) else 1
            for axis in axes
        )
        planned.append(Work(examples[space.method], packs, min(packs, PACK_SIZES * batches)))
    options = plan.options
    return choose(options.compile, plan.task, plan.budget, planned, options.workers or usable_cores())


def _compiled_or(otherwise: Replaying | None, selective: bool) -> Choice:
    if compiler():
        return Choice(Replaying(compiled=True, selective=selective))
    if not selective:
        logger.warning("--compile always finds no C++ compiler; install one, or name it in $CXX")
    return Choice(otherwise, "there is no C++ compiler")


def _calls(task: ModuleTask, method: Settings, budget: Budget) -> float:
    """About how many oracle calls one run makes. The method is not run, since a user's may hang."""
    values = method.values()
    if budget.is_timed:
        return budget.amount * CALLS_PER_SECOND
    if not budget.passes:
        return budget.amount * (3 + sum(int(values.get(name, 0)) for name in ("inner_steps", "solver_steps")))
    rows = module_cache(task, 0, CPU).reader.rows("train")
    at_once = min(int(values.get("batch_size") or task.step_rows or rows), task.chunk_rows, rows)
    return budget.passes * rows / at_once
