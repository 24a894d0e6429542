"""Where each method stands with less to spend: fewer trials, fewer passes or less time."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.statistics import best_in_order, median_best
from bisweep.orchestrator.model.run import finite

_SPENDING_COLUMNS = 7

Reached = dict[MethodResult, list[float | None]]


@dataclass(frozen=True)
class RanksByBudget:
    """Each method's score, and its rank, at a few budgets."""

    #: `trials`, `oracle_cost` or `seconds`.
    spent: str
    budgets: list[float]
    values: Reached
    ranks: Reached


def by_trials(task: TaskComparison) -> Reached:
    """What a search reaches with 1, 2, … trials, as a median over searches. Empty if nothing was searched."""
    criterion, found = task.spec.criterion, {}
    reach = best_in_order if is_adaptive(task) else median_best
    for winner in task.winners:
        searches: dict[int | None, list[float | None]] = defaultdict(list)
        for run in winner.trials:
            if run.status != "unfinished":
                searches[run.search].append(winner.final_value(run, task.criterion))
        if any(value is not None for values in searches.values() for value in values):
            reached = pd.DataFrame(
                [reach(values, criterion.maximise) for values in searches.values()], dtype=float
            )
            medians = reached.ffill(axis=1).fillna(criterion.worst).median()
            found[winner] = [finite(median) for median in medians]
    return found if any(len(values) > 1 for values in found.values()) else {}


def is_adaptive(task: TaskComparison) -> bool:
    """Whether later trials depend on earlier ones, so that they cannot be shuffled."""
    return any(sweep.spec.search not in ("grid", "random") for sweep in task.sweeps)


def ranks_by_budget(task: TaskComparison) -> list[RanksByBudget]:
    found = [_tuning(task), *(_training(task, spent) for spent in ("oracle_cost", "seconds"))]
    return [ranks for ranks in found if ranks]


def score_ratios(task: TaskComparison) -> dict[str, float]:
    """The factor by which each method's score is worse than the best; empty unless all are positive."""
    floor = task.display.score(task.measure).floor or -math.inf
    scores = {winner: task.estimate(winner) for winner in task.winners}
    means = {
        winner: max(score.mean, floor) for winner, score in scores.items() if score and not task.lost(winner)
    }
    if not means or min(means.values()) <= 0:
        return {}
    power = -1 if task.higher_is_better(task.measure) else 1
    return _over_the_least(
        {winner.name: means[winner] ** power if winner in means else math.inf for winner in scores}
    )


def cost_ratios(task: TaskComparison) -> dict[str, float]:
    """Each method's oracle cost to reach the median method's last score, as a multiple of the least."""
    key, sign = task.curve_key, task.spec.criterion.sign
    floor = task.display.score(key).floor or -math.inf
    curves = {}
    for winner in task.winners:
        if winner.records(key) and not task.lost(winner):
            cost, mean, _ = winner.band(key, "oracle_cost")
            curves[winner.name] = cost, sign * np.maximum(mean, floor)
    if not curves or any(cost[0] > 0 for cost, _ in curves.values()):  # a stream's curve has no start
        return {}
    target = statistics.median_high(heights[-1] for _, heights in curves.values())
    costs = {name: cost[heights <= target].min(initial=math.inf) for name, (cost, heights) in curves.items()}
    return _over_the_least({winner.name: float(costs.get(winner.name, math.inf)) for winner in task.winners})


def _over_the_least(amounts: dict[str, float]) -> dict[str, float]:
    least = min(amounts.values())
    return {name: amount / least for name, amount in amounts.items()} if least > 0 else {}


def _tuning(task: TaskComparison) -> RanksByBudget | None:
    reached = by_trials(task)
    if len(reached) < 2:
        return None
    budgets = _round_numbers(1, max(map(len, reached.values())))
    budgets = [n for n in budgets if any(values[: int(n)][-1] is not None for values in reached.values())]
    values = {winner: [own[: int(n)][-1] for n in budgets] for winner, own in reached.items()}
    pruned = [winner for winner in reached if any(run.status == "pruned" for run in winner.trials)]
    return RanksByBudget("trials", budgets, values, _ranks(task, values, pruned))


def _training(task: TaskComparison, spent: str) -> RanksByBudget | None:
    key = task.curve_key
    bands = {
        winner: winner.band(key, spent)
        for winner in task.winners
        if winner.records(key) and winner.records(spent)
    }
    # A curve that has no start is of a stream, whose score means something else at each point.
    if len(bands) < 2 or any(x[0] > 0 or x[-1] <= 0 for x, _, _ in bands.values()):
        return None
    first, last = min(x[x > 0][0] for x, _, _ in bands.values()), max(x[-1] for x, _, _ in bands.values())
    budgets = _round_numbers(first, last)[-_SPENDING_COLUMNS:]
    values: Reached = {
        winner: [float(y[x <= budget][-1]) for budget in budgets] for winner, (x, y, _) in bands.items()
    }
    return RanksByBudget(spent, budgets, values, _ranks(task, values))


def _round_numbers(first: float, last: float) -> list[float]:
    """1, 2, 5, 10, … from `first`, and then `last` itself."""
    powers = range(math.floor(math.log10(first)), math.ceil(math.log10(last)) + 1)
    numbers = (float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5))
    return [*(number for number in numbers if first <= number < 0.85 * last), float(last)]


def _ranks(task: TaskComparison, values: Reached, pruned: Iterable[MethodResult] = ()) -> Reached:
    sign = task.spec.criterion.sign
    floor = task.display.score(task.criterion).floor or -math.inf

    def rank(index: int, value: float | None, column: Sequence[float | None]) -> float | None:
        # A method that has no value because its trials diverged is last. One that was pruned may be first.
        if value is None or any(values[winner][index] is None for winner in pruned):
            return None
        return 1 + sum(
            sign * max(other, floor) < sign * max(value, floor) for other in column if other is not None
        )

    columns = list(zip(*values.values(), strict=True))
    return {
        winner: [rank(*pair, columns[pair[0]]) for pair in enumerate(own)] for winner, own in values.items()
    }
