"""Finds, before any work, the settings under which one step would cost far more than the whole budget."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from bisweep.errors import UsageError
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.planning.plan import POINTS_CHECKED, Plan
from bisweep.registry import is_built_in
from bisweep.search_spaces.method_space import MethodSpace
from bisweep.settings import Settings
from bisweep.tasks import Pack, Task

#: Each of these counts turns of a loop that every outer step makes.
_LOOP_LENGTHS = ("inner_steps", "solver_steps")
#: A turn makes at least one oracle call, and in a built-in method at most this many.
_CALLS_PER_TURN = 8


def check_step_cost(task: Task, budget: Budget, configs: Iterable[Settings]) -> Settings | None:
    """Refuse a loop that is surely too long. Return the dearest configuration, if it may be too dear."""
    loops = [
        (config, name, turns)
        for config in configs
        for name in _LOOP_LENGTHS
        if isinstance(turns := getattr(config, name, None), int)
        and turns * _CALLS_PER_TURN > budget.dearest_step
    ]
    if not loops or not budget.passes or task.is_stream:
        return None
    rows = task.learner(Pack([loops[0][0]])).rows_per_pass

    def least_passes(loop: tuple[Settings, str, int]) -> float:
        batch = getattr(loop[0], "batch_size", 0) or getattr(task, "step_rows", 0) or rows
        return loop[2] * min(batch, rows) / rows

    config, name, turns = dearest = max(loops, key=least_passes)
    if (passes := least_passes(dearest)) > budget.dearest_step:
        raise UsageError(
            f"with {name}={turns}, one step of {config.name} costs at least {passes:.3g} "
            f"passes, and the whole budget is {budget}. Lower {name}, or raise --cost"
        )
    return config if passes * _CALLS_PER_TURN > budget.dearest_step else None


def too_dear(plan: Plan, configs: Iterable[Settings]) -> Iterator[tuple[str, str]]:
    """Take a step with each configuration, and yield the method and reason for those that cost too much."""
    for config in configs:
        if is_built_in(type(config)):  # a user's step may hang
            learner = plan.task.learner(Pack([config]))
            learner.advance()
            if (passes := learner.meter.total / learner.rows_per_pass) > plan.budget.dearest_step:
                yield config.name, f"one step can cost {passes:.3g} passes, so it needs a larger --cost"


def corners(space: MethodSpace) -> Iterator[Settings]:
    """The configurations in which every number is at its least or its most."""
    for point in islice(space.corners(), POINTS_CHECKED):
        with suppress(UsageError):  # the search passes over a corner that the method refuses
            yield space.defaults.create(space.settings(point))
