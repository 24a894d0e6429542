"""Tries the task and the methods out before any work."""

from collections.abc import Mapping
from itertools import islice

from bisweep.errors import NeedsGpu, UsageError
from bisweep.log import logger, note
from bisweep.methods.core.support import check_optimizers
from bisweep.orchestrator.codehash.probe import returns_from_its_steps
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.planning.plan import POINTS_CHECKED, Plan
from bisweep.registry import is_built_in
from bisweep.settings import Settings
from bisweep.tasks import DataError, Pack, Preflight, Task

#: Each of these counts oracle calls that every outer step makes.
_LOOP_LENGTHS = ("inner_steps", "solver_steps")


def fetch_ahead(task: Task) -> None:
    """Download test. It is not needed until the search is over, so a failure only warns."""
    try:
        task.fetch()
    except DataError as error:
        logger.warning("the search can run, but test cannot be scored yet: %s", error)


def drop_unsupported_methods(plan: Plan, allowed: bool) -> tuple[Plan, list[str]]:
    """The plan without the methods that the task refuses, and the task's warnings.

    Unless leaving methods out is `allowed`, and some remain, a refusal is a `UsageError`.
    """
    for space in plan.spaces.values():
        check_optimizers(space.defaults, space.axes)
        for point in islice(space.corners(), POINTS_CHECKED):
            check_step_cost(plan.task, plan.budget, space.defaults, {**space.defaults.values(), **point})
    for text in plan.notes:
        note(text)
    try:
        found = try_out(plan.task, plan.examples())
    except NeedsGpu as error:
        if not plan.options.address or plan.options.device == "cpu":
            raise
        return plan, [f"this node has no GPU, so the task's derivatives have not been checked: {error}"]
    remaining = plan.without(found.refused)
    if found.refused and not (allowed and remaining.spaces):
        by_reason: dict[str, list[str]] = {}
        for name, reason in found.refused.items():
            by_reason.setdefault(reason, []).append(name)
        lines = (
            f"{', '.join(names)} cannot run on {plan.task.name}: {reason}"
            for reason, names in by_reason.items()
        )
        raise UsageError("\n".join(lines))
    return remaining, list(found.warnings)


def try_out(task: Task, methods: Mapping[str, Settings]) -> Preflight:
    """The task's own checks. A method that would hang or exit in them is left to fail as a run, by name."""
    if not is_built_in(type(task)) or type(task).preflight is not Task.preflight:
        methods = {name: method for name, method in methods.items() if returns_from_its_steps(method)}
    return task.preflight(methods)


def check_step_cost(task: Task, budget: Budget, method: Settings, values: Mapping[str, object]) -> None:
    """Refuse settings under which one step would cost far more than the whole budget."""
    for name in _LOOP_LENGTHS:
        calls = values.get(name)
        if budget.passes and not task.is_stream and isinstance(calls, int) and calls > budget.dearest_step:
            rows = task.learner(Pack([method])).rows_per_pass
            batch = min(rows, values.get("batch_size") or getattr(task, "step_rows", 0) or rows)  # type: ignore[type-var]
            if (passes := calls * batch / rows) > budget.dearest_step:  # type: ignore[operator]
                raise UsageError(
                    f"with {name}={calls}, one step of {method.name} costs at least {passes:.3g} "
                    f"passes, and the whole budget is {budget}. Lower {name}, or raise --cost"
                )
