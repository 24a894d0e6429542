"""Where each method stands with less to spend: fewer trials, fewer passes or less time."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bisweep.orchestrator.report.contender import Contender
from bisweep.orchestrator.report.data import Contest
from bisweep.orchestrator.report.statistics import best_in_order, median_best

_SPENDING_COLUMNS = 7

Reached = dict[Contender, list[float | None]]


@dataclass(frozen=True)
class Race:
    """Each method's score, and its rank, at a few budgets."""

    #: `trials`, `oracle_cost` or `seconds`.
    spent: str
    budgets: list[float]
    values: Reached
    ranks: Reached


def by_trials(task: Contest) -> Reached:
    """What each search reaches with 1, 2, … trials. Empty if nothing was searched."""
    found = {}
    for winner in task.winners:
        ended = (run for run in winner.trials if run.status != "unfinished")
        values = [winner.final_value(run, task.criterion) for run in ended]
        if any(value is not None for value in values):
            reach = best_in_order if is_adaptive(task) else median_best
            found[winner] = reach(values, task.outline.maximise)
    return found if any(len(values) > 1 for values in found.values()) else {}


def is_adaptive(task: Contest) -> bool:
    """Whether later trials depend on earlier ones, so that they cannot be shuffled."""
    return any(sweep.outline.search not in ("grid", "random") for sweep in task.sweeps)


def races(task: Contest) -> list[Race]:
    found = [_tuning(task), *(_training(task, spent) for spent in ("oracle_cost", "seconds"))]
    return [race for race in found if race]


def score_ratios(task: Contest) -> dict[str, float]:
    """The factor by which each method's score is worse than the best; empty unless all are positive."""
    floor = task.display.score(task.measure).floor or -math.inf
    scores = {each: list(task.scores(each).values()) for each in task.winners}
    means = {each: max(float(np.mean(own)), floor) for each, own in scores.items() if own and not each.lost}
    if not means or min(means.values()) <= 0:
        return {}
    power = -1 if task.higher_is_better(task.measure) else 1
    return _over_the_least(
        {each.name: means[each] ** power if each in means else math.inf for each in scores}
    )


def cost_ratios(task: Contest) -> dict[str, float]:
    """Each method's oracle cost to reach the median method's last score, as a multiple of the least."""
    key, sign = task.curve_key, -1 if task.outline.maximise else 1
    floor = task.display.score(key).floor or -math.inf
    curves = {}
    for each in task.winners:
        if each.records(key) and not each.lost:
            cost, mean, _ = each.band(key, "oracle_cost")
            curves[each.name] = cost, sign * np.maximum(mean, floor)
    if not curves or any(cost[0] > 0 for cost, _ in curves.values()):  # a stream's curve has no start
        return {}
    target = statistics.median_high(heights[-1] for _, heights in curves.values())
    costs = {name: cost[heights <= target].min(initial=math.inf) for name, (cost, heights) in curves.items()}
    return _over_the_least({each.name: float(costs.get(each.name, math.inf)) for each in task.winners})


def _over_the_least(amounts: dict[str, float]) -> dict[str, float]:
    least = min(amounts.values())
    return {name: amount / least for name, amount in amounts.items()} if least > 0 else {}


def _tuning(task: Contest) -> Race | None:
    reached = by_trials(task)
    if len(reached) < 2:
        return None
    budgets = _round_numbers(1, max(map(len, reached.values())))
    budgets = [n for n in budgets if any(values[: int(n)][-1] is not None for values in reached.values())]
    values = {each: [own[: int(n)][-1] for n in budgets] for each, own in reached.items()}
    pruned = [each for each in reached if any(run.status == "pruned" for run in each.trials)]
    return Race("trials", budgets, values, _ranks(task, values, pruned))


def _training(task: Contest, spent: str) -> Race | None:
    key = task.curve_key
    bands = {
        each: each.band(key, spent) for each in task.winners if each.records(key) and each.records(spent)
    }
    # A curve that has no start is of a stream, whose score means something else at each point.
    if len(bands) < 2 or any(x[0] > 0 or x[-1] <= 0 for x, _, _ in bands.values()):
        return None
    first, last = min(x[x > 0][0] for x, _, _ in bands.values()), max(x[-1] for x, _, _ in bands.values())
    budgets = _round_numbers(first, last)[-_SPENDING_COLUMNS:]
    values: Reached = {
        each: [float(y[x <= budget][-1]) for budget in budgets] for each, (x, y, _) in bands.items()
    }
    return Race(spent, budgets, values, _ranks(task, values))


def _round_numbers(first: float, last: float) -> list[float]:
    """1, 2, 5, 10, … from `first`, and then `last` itself."""
    powers = range(math.floor(math.log10(first)), math.ceil(math.log10(last)) + 1)
    numbers = (float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5))
    return [*(number for number in numbers if first <= number < 0.85 * last), float(last)]


def _ranks(task: Contest, values: Reached, pruned: Iterable[Contender] = ()) -> Reached:
    sign = -1 if task.outline.maximise else 1
    floor = task.display.score(task.criterion).floor or -math.inf

    def rank(index: int, value: float | None, column: Sequence[float | None]) -> float | None:
        # A method that has no value because its trials diverged is last. One that was pruned may be first.
        if value is None or any(values[each][index] is None for each in pruned):
            return None
        return 1 + sum(
            sign * max(other, floor) < sign * max(value, floor) for other in column if other is not None
        )

    columns = list(zip(*values.values(), strict=True))
    return {each: [rank(*pair, columns[pair[0]]) for pair in enumerate(own)] for each, own in values.items()}
