"""Who is ahead of whom, and by more than the noise between seeds, on one task or over several."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from bisweep.orchestrator.report.contender import Contender
from bisweep.orchestrator.report.data import Contest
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


def gap(task: Contest, first: Contender, second: Contender, key: str = "") -> Difference | None:
    """`first` minus `second` on the ranking's measure, or on `key` after selection."""
    one, other = (each.by_seed(key) if key else task.scores(each) for each in (first, second))
    exact = first.deterministic and second.deterministic and bool(key or task.scored)
    return paired(one, other, exact=exact, floor=task.display.score(key or task.measure).floor)


def favours_first(task: Contest, difference: Difference | None, key: str = "") -> bool:
    sign = 1 if task.higher_is_better(key or task.measure) else -1
    return difference is not None and sign * difference.mean > 0


def mean_score(task: Contest, contender: Contender) -> float | None:
    scores = task.scores(contender)
    return statistics.fmean(scores.values()) if scores else None


def contestants(task: Contest) -> list[Contender]:
    """The winners, best first; without any that ran well, yet has no such score."""
    scored = task.scored
    able = [each for each in task.winners if task.scores(each) or not (scored and each.finished)]
    return sorted(able, key=lambda each: _order(task, each))


def featured(task: Contest) -> list[Contender]:
    """Those that one figure can tell apart, in the sweep's order: all, each method's best, or the leaders."""
    if len(task.winners) <= MOST_FEATURED:
        return task.winners
    best = [*{each.method: each for each in (*task.winners, *task.by_criterion[::-1])}.values()]
    if len(best) > MOST_FEATURED:
        best = [each for each in contestants(task) if each in best][:LEADERS]
    return [each for each in task.winners if each in best]


def rank_task(task: Contest, leads: Leads | None = None) -> list[Standing]:
    """Best first. `leads` are those of a larger family of comparisons that this task is part of."""
    leads = clear_leads([task]) if leads is None else leads
    ranked, standings = contestants(task), []
    orders = [_order(task, each) for each in ranked]
    for own, order in zip(ranked, orders, strict=True):
        above = [each for each in ranked if (task.name, each.name, own.name) in leads]
        below = [each for each in ranked if (task.name, own.name, each.name) in leads]
        tied = [each.name for each in ranked if each not in (own, *above, *below)]
        bounds = (1 + len(above), len(ranked) - len(below))
        rank, value = 1 + orders.index(order), mean_score(task, own)
        standings.append(Standing(own.name, own.title, rank, value, tied, bounds))
    return standings


def clear_leads(tasks: Sequence[Contest]) -> Leads:
    """All pairs on all tasks are judged together, since the best is known only after looking."""
    leads: Leads = set()
    gaps, in_order = {}, set()
    for task in tasks:
        for better, worse in combinations(contestants(task), 2):
            key = (task.name, better.name, worse.name)
            gaps[key] = gap(task, better, worse)
            if favours_first(task, gaps[key]):
                in_order.add(key)
            elif task.scores(better) and not task.scores(worse) and not task.unfinished:
                leads.add(key)
    rivals = sum(max(len(contestants(each)) - 1, 0) for each in tasks)
    return leads | (beyond_noise(gaps, rivals) & in_order)


def rank_tasks(tasks: Sequence[Contest]) -> list[Standing]:
    """By mean rank. A method is ahead of another if it leads clearly on most of the tasks that they share."""
    if len(tasks) == 1:
        return rank_task(tasks[0])
    leads = clear_leads(tasks)
    places = {each.name: {found.name: found for found in rank_task(each, leads)} for each in tasks}
    titles = {name: standing.title for task in places.values() for name, standing in task.items()}
    spans = {name: _mean_ranks(name, list(places.values()), len(titles)) for name in titles}
    has_result = {name for task in places.values() for name, each in task.items() if each.value is not None}
    orders = {name: (name not in has_result, round(spans[name][0], 9)) for name in titles}
    names = sorted(titles, key=orders.__getitem__)

    def ahead(one: str, other: str) -> bool:
        shared = [name for name, task in places.items() if one in task and other in task]
        clear = sum((name, one, other) in leads for name in shared)
        return 2 * clear > len(shared) and orders[one] < orders[other]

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


def _order(task: Contest, contender: Contender) -> tuple[bool, int, float]:
    """A seed that diverged is worse than any score, so a mean over the others cannot make up for it."""
    mean = mean_score(task, contender)
    if mean is None:
        return True, 0, 0.0
    floor = task.display.score(task.measure).floor
    mean = mean if floor is None else max(mean, floor)
    lost = contender.lost if task.scored else 0
    return False, lost, -mean if task.higher_is_better(task.measure) else mean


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
