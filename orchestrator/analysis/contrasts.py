"""The differences that a report tabulates, each tested in the same family as in the verdict."""

from itertools import combinations

from bisweep.orchestrator.analysis.comparison import Pair, TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.statistics import Difference
from bisweep.orchestrator.model.run import BLACK_BOX, FROZEN_V


def against_others(task: TaskComparison, key: str) -> dict[Pair, Difference | None]:
    """Each method minus each control, the leader's first. After one search, also minus each other method."""
    methods = [
        winner for winner in (task.contestants if task.is_tested else task.by_criterion) if winner.finished
    ]
    found = {} if task.is_tested else task.differences(list(combinations(methods, 2)), key)
    apart = [
        control for control in task.controls if control.name in (FROZEN_V, BLACK_BOX, *task.display.oracles)
    ]
    for family in ([control for control in task.controls if control not in apart], *([own] for own in apart)):
        found |= task.differences([(method, control) for method in methods for control in family], key)
    return found


def against_frozen(task: TaskComparison, key: str) -> dict[Pair, Difference | None]:
    """Each winner minus its own settings with v frozen."""
    pairs = [(winner, task.frozen[winner.name]) for winner in task.in_order if winner.name in task.frozen]
    return task.differences(pairs, key, by_seed=True)


def gain_kept(task: TaskComparison, winner: MethodResult, frozen: MethodResult) -> float | None:
    """The share of a winner's gain in the criterion, from step 0, that remains with v frozen."""
    criterion = task.spec.criterion
    gains = [
        {run.seed: run.start - criterion.of(run) for run in result.finished if run.start is not None}
        for result in (winner, frozen)
    ]
    whole, kept = (sum(own[seed] for seed in gains[0].keys() & gains[1].keys()) for own in gains)
    return kept / whole if criterion.sign * whole > 0 else None
