"""Tries the task and the methods out before any work."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from bisweep.errors import NeedsGpu, UsageError
from bisweep.log import logger, note
from bisweep.methods.core.support import check_optimizers
from bisweep.orchestrator.codehash.probe import returns_from_its_steps
from bisweep.orchestrator.planning.plan import POINTS_CHECKED, Plan
from bisweep.registry import is_built_in
from bisweep.search_spaces.method_space import MethodSpace
from bisweep.settings import Settings
from bisweep.tasks import DataError, Preflight, Task


class Unsupported(UsageError):
    """The task refuses methods that the command cannot do without."""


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
        plan.step_costs.check(space.defaults, islice(space.corners(), POINTS_CHECKED))
    for text in plan.notes:
        note(text)
    try:
        found = try_out(plan.task, plan.examples())
    except NeedsGpu as error:
        if not plan.options.address or plan.options.device == "cpu":
            raise
        return plan, [f"this node has no GPU, so the task's derivatives have not been checked: {error}"]
    refused = {
        space.method: f"its shortest step would overrun the budget of {plan.budget}; raise --cost"
        for space in plan.spaces.values()
        if space.method not in found.refused and _is_too_dear(plan, space)
    } | dict(found.refused)
    remaining = plan.without(refused)
    if refused and not (allowed and remaining.spaces):
        by_reason: dict[str, list[str]] = {}
        for name, reason in refused.items():
            by_reason.setdefault(reason, []).append(name)
        lines = (
            f"{', '.join(names)} cannot run on {plan.task.name}: {reason}"
            for reason, names in by_reason.items()
        )
        raise Unsupported("\n".join(lines))
    return remaining, list(found.warnings)


def try_out(task: Task, methods: Mapping[str, Settings]) -> Preflight:
    """The task's own checks. A method that would hang or exit in them is left to fail as a run, by name."""
    if not is_built_in(type(task)) or type(task).preflight is not Task.preflight:
        methods = {name: method for name, method in methods.items() if returns_from_its_steps(method)}
    return task.preflight(methods)


def _is_too_dear(plan: Plan, space: MethodSpace) -> bool:
    """Whether the budget holds a step at no corner of the space."""
    found = False
    for point in islice(space.corners(), POINTS_CHECKED):
        with suppress(ValueError, AssertionError):  # the method itself may refuse a corner
            if plan.step_costs.affords(space.configuration(point)):
                return False
            found = True
    return found
