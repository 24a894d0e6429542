"""Works out whether a task's criterion is to be minimised or maximised, and never guesses."""

import re

from bisweep.errors import UsageError
from bisweep.orchestrator.model.criterion import Criterion
from bisweep.tasks import Task

#: The words by which a score is known to be better when lower.
_LOWER_IS_BETTER = re.compile(
    r"(?<![a-z])(loss|err(or)?|dist(ance)?|norm|gap|residual|regret|risk|cost|violation|deviance|divergence"
    r"|entropy|xent|ce|kl|nll|ppl|perplexity|bp[bc]|brier|r?mse|mae|mape|sse|l[12]|[cw]er|fid)(?![a-z])"
)


def criterion_of(task: type[Task], retrained: bool = False) -> Criterion:
    """The task's criterion, with the direction that `maximise`, its `display` or its name gives."""
    name = task.criterion
    shown = task.display.score(name).higher_is_better
    # A base class's `maximise` says nothing of a criterion that a subclass has chosen.
    stated = task.maximise if _depth(task, "maximise") <= _depth(task, "criterion") else None
    if None not in (stated, shown) and stated != shown:
        raise UsageError(
            f"{task.name} has maximise = {stated}, but {'higher' if shown else 'lower'} {name} is better. "
            "Correct `maximise`, or declare the score in the task's `display`."
        )
    for maximise in (stated, shown):
        if maximise is not None:
            return Criterion(name, bool(maximise), retrained)
    if not _LOWER_IS_BETTER.search(name.lower()) or "maximize" in dir(task):
        raise UsageError(
            f"{task.name} does not say which way its criterion {name!r} is better. "
            "Write `maximise = True` or `maximise = False` in its class."
        )
    return Criterion(name, False, retrained)


def _depth(cls: type, attribute: str) -> int:
    return next(depth for depth, base in enumerate(cls.__mro__) if attribute in vars(base))
