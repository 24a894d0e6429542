"""Who is ahead of whom, and by more than the noise between seeds, on one task or over several."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from bisweep.orchestrator.report.contender import Contender
from bisweep.orchestrator.report.data import Comparison
from bisweep.orchestrator.report.statistics import Difference, beyond_noise, paired

#: A figure with more methods than this names the `LEADERS` alone.
MOST_FEATURED, LEADERS = 12, 8
#: Each (task, better, worse), by name.
Leads = set[tuple[str, str, str]]


@dataclass(frozen=True)
class Standing:
    name: str
    title: str
    #: Equals share the better rank.
    rank: int
    #: The mean score; over several tasks, the mean rank. None for a method with no result.
    value: float | None
    #: The names of those from which it cannot be told apart.
    tied_with: list[str]
    #: The best and the worst rank (or mean rank) that the clear leads leave open.
    bounds: tuple[float, float]


def gap(comparison: Comparison, first: Contender, second: Contender, key: str = "") -> Difference | None:
    """`first` minus `second` on the ranking's measure, or on `key` after selection."""
    one, other = (each.by_seed(key) if key else comparison.scores(each) for each in (first, second))
    exact = first.deterministic and second.deterministic and bool(key or comparison.scored)
    return paired(one, other, exact=exact, floor=comparison.display.score(key or comparison.measure).floor)


def favours_first(comparison: Comparison, difference: Difference | None, key: str = "") -> bool:
    sign = 1 if comparison.higher_is_better(key or comparison.measure) else -1
    return difference is not None and sign * difference.mean > 0


def mean_score(comparison: Comparison, contender: Contender) -> float | None:
    scores = comparison.scores(contender)
    return statistics.fmean(scores.values()) if scores else None


def contestants(comparison: Comparison) -> list[Contender]:
    """The winners, best first; without any that ran well, yet has no such score."""
    scored = comparison.scored
    able = [each for each in comparison.winners if comparison.scores(each) or not (scored and each.finished)]
    return sorted(able, key=lambda each: _order(comparison, each))


def featured(comparison: Comparison) -> list[Contender]:
    """Those that one figure can tell apart, in the sweep's order: all, each method's best, or the leaders."""
    if len(comparison.winners) <= MOST_FEATURED:
        return comparison.winners
    best = [*{each.method: each for each in (*comparison.winners, *comparison.by_criterion[::-1])}.values()]
    if len(best) > MOST_FEATURED:
        best = [each for each in contestants(comparison) if each in best][:LEADERS]
    return [each for each in comparison.winners if each in best]


def rank_task(comparison: Comparison, leads: Leads | None = None) -> list[Standing]:
    """Best first. `leads` are those of a larger family of comparisons that this task is part of."""
    leads = clear_leads([comparison]) if leads is None else leads
    ranked, standings = contestants(comparison), []
    orders = [_order(comparison, each) for each in ranked]
    for own, order in zip(ranked, orders, strict=True):
        above = [each for each in ranked if (comparison.name, each.name, own.name) in leads]
        below = [each for each in ranked if (comparison.name, own.name, each.name) in leads]
        tied = [each.name for each in ranked if each not in (own, *above, *below)]
        bounds = (1 + len(above), len(ranked) - len(below))
        rank, value = 1 + orders.index(order), mean_score(comparison, own)
        standings.append(Standing(own.name, own.title, rank, value, tied, bounds))
    return standings


def clear_leads(comparisons: Sequence[Comparison]) -> Leads:
    """All pairs on all tasks are judged together, since the best is known only after looking."""
    leads: Leads = set()
    gaps, in_order = {}, set()
    for comparison in comparisons:
        for better, worse in combinations(contestants(comparison), 2):
            key = (comparison.name, better.name, worse.name)
            gaps[key] = gap(comparison, better, worse)
            if favours_first(comparison, gaps[key]):
                in_order.add(key)
            elif comparison.scores(better) and not comparison.scores(worse) and not comparison.unfinished:
                leads.add(key)
    rivals = sum(max(len(contestants(each)) - 1, 0) for each in comparisons)
    return leads | (beyond_noise(gaps, rivals) & in_order)


def rank_tasks(comparisons: Sequence[Comparison]) -> list[Standing]:
    """By mean rank. A method is ahead of another if it leads clearly on more tasks than it trails on."""
    if len(comparisons) == 1:
        return rank_task(comparisons[0])
    leads = clear_leads(comparisons)
    tasks = {each.name: {found.name: found for found in rank_task(each, leads)} for each in comparisons}
    titles = {name: standing.title for task in tasks.values() for name, standing in task.items()}
    spans = {name: _mean_ranks(name, list(tasks.values()), len(titles)) for name in titles}
    has_result = {name for task in tasks.values() for name, each in task.items() if each.value is not None}
    orders = {name: (name not in has_result, round(spans[name][0], 9)) for name in titles}
    names = sorted(titles, key=orders.__getitem__)

    def ahead(one: str, other: str) -> bool:
        shared = {name: task for name, task in tasks.items() if one in task and other in task}
        clear = sum((name, one, other) in leads for name in shared)
        trailing = sum(task[one].rank > task[other].rank for task in shared.values())
        return clear > trailing and orders[one] < orders[other]

    return [
        Standing(
            name,
            titles[name],
            1 + sum(order < orders[name] for order in orders.values()),
            spans[name][0] if name in has_result else None,
            [other for other in names if other != name and not ahead(name, other) and not ahead(other, name)],
            (spans[name][1], spans[name][2]),
        )
        for name in names
    ]


def _order(comparison: Comparison, contender: Contender) -> tuple[bool, int, float]:
    """A seed that diverged is worse than any score, so a mean over the others cannot make up for it."""
    mean = mean_score(comparison, contender)
    if mean is None:
        return True, 0, 0.0
    floor = comparison.display.score(comparison.measure).floor
    mean = mean if floor is None else max(mean, floor)
    lost = contender.lost if comparison.scored else 0
    return False, lost, -mean if comparison.higher_is_better(comparison.measure) else mean


def _mean_ranks(name: str, tasks: Sequence[dict[str, Standing]], methods: int) -> list[float]:
    """Its mean rank and that mean's bounds, over the tasks on which it ran.

    Equals split their ranks, and a task with fewer methods is stretched to the same range as the others.
    """
    found = []
    for task in tasks:
        if name in task and len(task) > 1:
            own = task[name]
            middle = own.rank + (sum(each.rank == own.rank for each in task.values()) - 1) / 2
            found.append([1 + (rank - 1) * (methods - 1) / (len(task) - 1) for rank in (middle, *own.bounds)])
    return [statistics.fmean(column) for column in zip(*found, strict=True)] or [
        (1 + methods) / 2,
        1,
        methods,
    ]
