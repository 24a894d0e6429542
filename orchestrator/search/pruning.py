"""Which runs stop early. A decision waits for its whole rung, so it cannot depend on who finished first."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence

import optuna
from optuna.trial import create_trial

from bisweep.orchestrator.planning.budget import Budget
from bisweep.orchestrator.record.trial import Run
from bisweep.tasks import Task

#: The shares of the budget at which runs are compared.
RUNGS = (0.1, 1 / 3)
#: The share of runs that goes on from each. The first cut is gentle, for the sake of slow starters.
KEPT_SHARES = (1 / 2, 1 / 4)
ALWAYS_KEPT = 2
#: On a shorter budget the first rung would judge runs on a handful of steps.
SHORTEST_SAFE_BUDGET = 200


def prunes_by_default(task: Task, methods: Iterable[str], budget: Budget, search: str) -> bool:
    """Only where benchmarks/pruning.py has shown it safe."""
    long_enough = budget.unit == "steps" and budget.amount >= SHORTEST_SAFE_BUDGET
    return search == "grid" and long_enough and all(method in task.prunes_safely for method in methods)


def survivors(count: int, rung: int) -> int:
    return min(count, max(ALWAYS_KEPT, math.ceil(count * KEPT_SHARES[rung])))


def expected_share(count: int) -> float:
    """The share of a full search's work that is left when `count` runs are pruned."""
    work, alive = float(count), count
    for rung, share in enumerate(RUNGS):
        kept = survivors(alive, rung)
        work, alive = work - (alive - kept) * (1 - share), kept
    return work / count


def losers(peers: Sequence[Run], rung: int, maximise: bool) -> list[Run]:
    """Of one method's runs that reached this rung, those that Optuna's percentile pruner would stop."""
    if len(peers) <= ALWAYS_KEPT:
        return []
    # The pruner compares with completed trials only, so the rung is a study of its own.
    trials = [create_trial(value=run.rungs[rung], intermediate_values={0: run.rungs[rung]}) for run in peers]
    study = optuna.create_study(direction="maximize" if maximise else "minimize")
    study.add_trials(trials)
    # The cut falls halfway between the last survivor and the first loser.
    percentile = 100 * (survivors(len(peers), rung) - 0.5) / (len(peers) - 1)
    pruner = optuna.pruners.PercentilePruner(percentile, n_startup_trials=0)
    # Each verdict scans the whole study, so bisect for the first loser rather than ask about every run.
    ranked = sorted(range(len(peers)), key=lambda index: peers[index].rungs[rung], reverse=maximise)
    first_loser = bisect_left(ranked, True, key=lambda index: pruner.prune(study, trials[index]))
    return [peers[index] for index in sorted(ranked[first_loser:])]
