"""Who is ahead of whom, and which differences are significant. Every test of a report is made here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import pandas as pd

from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.ranking import Ranking, is_logarithmic
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.searches import rank_searches
from bisweep.orchestrator.analysis.statistics import Difference, Estimate, estimate, paired, with_holm
from bisweep.orchestrator.analysis.task_results import TaskResults, by_task
from bisweep.orchestrator.model.criterion import retrained_name
from bisweep.orchestrator.model.spec import Look
from bisweep.tasks.display import RETRAINED

#: A figure with more methods than this names the `LEADERS` alone.
MOST_FEATURED, LEADERS = 12, 8
#: The floor of a loss that declares none, for taking its logarithm.
_TINY = 1e-300

Pair = tuple[MethodResult, MethodResult]


@dataclass(frozen=True)
class Gap:
    """How much worse than the best a method is, with a 95% interval that holds for all methods at once."""

    value: float
    low: float
    high: float
    #: Whether these are ratios to the best. Otherwise they are differences, in the score's own unit.
    is_ratio: bool

    @property
    def parity(self) -> float:
        """The value for a method that is as good as the best."""
        return 1.0 if self.is_ratio else 0.0


@dataclass(frozen=True)
class Standing:
    name: str
    title: str
    #: Equals share the better rank.
    rank: int
    #: Its score; over several tasks, its mean rank. None for a method with no result.
    value: float | None
    #: The names of those from which it cannot be told apart.
    tied_with: list[str]
    #: The best and the worst rank (or mean rank) that the clear leads leave open.
    bounds: tuple[float, float]
    #: Over several tasks, the fewest on any.
    searches: int
    gap: Gap | None = None


class TaskComparison(TaskResults):
    """A task's results, ranked and tested. Methods are told apart only by repeated searches."""

    @cached_property
    def is_tested(self) -> bool:
        return self.scored and self.is_repeated

    @cached_property
    def contestants(self) -> list[MethodResult]:
        """The winners, best first; without any that ran well, yet has no such score."""
        able = [
            winner for winner in self.winners if self.scores(winner) or not self._lacks_the_measure(winner)
        ]
        if not self.is_tested:
            return sorted(able, key=self._order)
        places = {name: place for place, name in enumerate(self._ranking.table.index)}
        return sorted(able, key=lambda winner: places.get(winner.name, math.inf))

    @cached_property
    def standings(self) -> list[Standing]:
        ranked, found = self.contestants, []
        names, orders = [winner.name for winner in ranked], [self._order(winner) for winner in ranked]
        for place, winner in enumerate(ranked):
            above = [name for name in names if (name, winner.name) in self.leads]
            below = [name for name in names if (winner.name, name) in self.leads]
            tied = [name for name in names if name not in (winner.name, *above, *below)]
            equals_before = len(list(takewhile(orders[place].__eq__, reversed(orders[:place]))))
            bounds, score = (1 + len(above), len(ranked) - len(below)), self.estimate(winner)
            searches, gap = len(winner.searches), self._gap(winner.name) if place else None
            found.append(
                Standing(
                    winner.name,
                    winner.title,
                    1 + place - equals_before,
                    score and score.mean,
                    tied,
                    bounds,
                    searches,
                    gap,
                )
            )
        return found

    @cached_property
    def leads(self) -> set[tuple[str, str]]:
        """Each pair of a method and one that is clearly behind it, as one with no result is."""
        names = [winner.name for winner in self.contestants if self.scores(winner)]
        without = [winner.name for winner in self.contestants if not (self.scores(winner) or self.unfinished)]
        leads = {(better, worse) for better in names for worse in without}
        if self.is_tested:
            led = self._ranking.table["ahead_of"] if names else {}
            leads |= {(better, worse) for better in names for worse in names[len(names) - led[better] :]}
        return leads

    @cached_property
    def resolution(self) -> Gap | None:
        """The smallest gap to the best that the searches could have shown; None if there is none."""
        if not self.is_tested or len(self._ranking.table) < 2:
            return None
        margin = self._ranking.resolution()
        return self._as_gap(margin, 0.0) if margin < math.inf else None

    @cached_property
    def featured(self) -> list[MethodResult]:
        """As many as one figure can tell apart: all, each method's best, or the leaders."""
        if len(self.winners) <= MOST_FEATURED:
            return self.winners
        best = [*{winner.method: winner for winner in (*self.winners, *self.by_criterion[::-1])}.values()]
        if len(best) > MOST_FEATURED:
            best = [winner for winner in self.contestants if winner in best][:LEADERS]
        return [winner for winner in self.winners if winner in best]

    @property
    def own_measure(self) -> str | None:
        """The ranking's score of the methods' own θ, where the ranking is on the retrained one."""
        key = self.measure.replace(RETRAINED, "", 1)
        return key if key != self.measure else None

    @cached_property
    def both_scores(self) -> list[str]:
        """The ranking's score, and that of the other θ (the own or the retrained one) if there is one."""
        other = self.own_measure or retrained_name(self.measure)
        return [
            self.measure,
            *([other] if any(self.scores(winner, other) for winner in self.winners) else []),
        ]

    @property
    def shown_scores(self) -> list[str]:
        """The scores of a table: those two first, where a narrow screen has them, and then all on test."""
        return [*dict.fromkeys([*self.both_scores, *self.test_keys])]

    @property
    def in_order(self) -> list[MethodResult]:
        """All winners, best first."""
        return [*dict.fromkeys([*self.contestants, *self.winners])]

    def estimate(self, result: MethodResult, key: str = "") -> Estimate | None:
        """A mean with its standard error. Over searches, that of a loss or a norm is the geometric one."""
        scores = list(self.scores(result, key).values())
        return estimate(scores, self._floor(key) if self.is_tested else None) if scores else None

    def is_better(self, difference: Difference | None, key: str = "") -> bool:
        """Whether a difference favours the first of its pair."""
        sign = 1 if self.higher_is_better(key or self.measure) else -1
        return difference is not None and sign * difference.direction > 0

    def differences(
        self, pairs: Sequence[Pair], key: str = "", by_seed: bool = False
    ) -> dict[Pair, Difference | None]:
        """The first of each pair minus the second, tested as one family.

        `by_seed` compares the runs of the recommended settings, even where there are repeated searches.
        """
        key, over_searches = key or self.measure, self.is_tested and not by_seed
        floor = self._floor(key) if over_searches else self.display.score(key).floor
        found = {}
        for pair in pairs:
            first, second = (
                result.by_search(key) if over_searches else result.by_seed(key) for result in pair
            )
            exact = not over_searches and all(result.deterministic for result in pair)
            found[pair] = paired(first, second, exact=exact, floor=floor)
        return with_holm(found)

    @cached_property
    def _ranking(self) -> Ranking:
        searches = {winner.name: winner.searches for winner in self.winners}
        return rank_searches(self.spec, searches, self.measure, self._looks())

    def _looks(self) -> Sequence[Look]:
        """Where sweeps differ: the looks of an adaptive one, or else the one look that all have reached."""
        schedules = [sweep.spec.looks for sweep in self.sweeps]
        return min(schedules, key=lambda looks: (-len(looks), looks[0].searches))

    def _gap(self, name: str) -> Gap | None:
        if not self.is_tested or name not in self._ranking.table.index:
            return None
        gap, margin = self._ranking.table.loc[name, ["gap", "margin"]]
        return self._as_gap(gap, margin) if math.isfinite(gap + margin) else None

    def _as_gap(self, gap: float, margin: float) -> Gap:
        is_ratio, unit = self._ranking.is_logarithmic, self.winners[0].unit(self.measure)
        value, low, high = (
            math.exp(min(end, 700)) if is_ratio else end * unit for end in (gap, gap - margin, gap + margin)
        )
        return Gap(value, low, high, is_ratio)

    def _floor(self, key: str) -> float | None:
        """The least value of a score that is compared by its logarithm; None for any other."""
        key = key or self.measure
        floor, higher = self.display.score(key).floor, self.higher_is_better(key)
        scores = [
            score for result in (*self.winners, *self.controls) for score in self.scores(result, key).values()
        ]
        return (floor or _TINY) if higher is not None and is_logarithmic(scores, higher, floor) else None

    def _lacks_the_measure(self, winner: MethodResult) -> bool:
        return self.scored and any(not run.has_score(self.measure) for run in winner.finished)

    def _order(self, winner: MethodResult) -> tuple[bool, int, float]:
        """A lost seed is worse than any score, so a mean over the others cannot make up for it."""
        if (score := self.estimate(winner)) is None:
            return True, 0, 0.0
        mean = max(score.mean, self.display.score(self.measure).floor or -math.inf)
        return False, self.lost(winner), -mean if self.higher_is_better(self.measure) else mean


class Comparison:
    """Sweeps of one task or of several, ranked on each task and over all of them."""

    def __init__(
        self, sweeps: Sequence[Results], methods: Sequence[str] | None = None, metric: str | None = None
    ) -> None:
        self.tasks = []
        for name, kin in by_task(sweeps, methods).items():
            self.tasks.append(task := TaskComparison(kin, methods, metric))
            task.name = name

    @cached_property
    def standings(self) -> list[Standing]:
        """By mean rank. A method is ahead of another if it leads clearly on most of their tasks."""
        if len(self.tasks) == 1:
            return self.tasks[0].standings
        table = self._mean_ranks()
        names, ranks = list(table.index), table["order"].rank(method="min")
        led = [len(names)]
        for place, name in enumerate(names):
            is_led = {other: self._leads(name, other) and ranks[name] < ranks[other] for other in names}
            last = takewhile(is_led.get, names[:place:-1])
            led.append(min(led[-1], len(list(last))))
        leads = {
            (name, other)
            for name, count in zip(names, led[1:], strict=True)
            for other in names[len(names) - count :]
        }
        return [
            Standing(
                name,
                row["title"],
                int(ranks[name]),
                row["rank"] if row["has_result"] else None,
                [other for other in names if other != name and not {(name, other), (other, name)} & leads],
                (row["best"], row["worst"]),
                int(row["searches"]),
            )
            for name, row in zip(names, table.to_dict("records"), strict=True)
        ]

    @property
    def winners(self) -> list[MethodResult]:
        """A winner of each name, from any task."""
        return [*{winner.name: winner for task in self.tasks for winner in task.winners}.values()]

    @property
    def featured(self) -> list[str]:
        """The names of as many methods as one figure can tell apart."""
        names = [standing.name for standing in self.standings]
        return names if len(names) <= MOST_FEATURED else names[:LEADERS]

    @property
    def unfinished(self) -> str:
        """Sentences that say how far the sweeps have come; empty once all are over."""
        going = [task for task in self.tasks if task.unfinished]
        several = len(self.tasks) > 1
        return " ".join(f"{task.name}: {task.unfinished}" if several else task.unfinished for task in going)

    @property
    def is_tested(self) -> bool:
        return any(task.is_tested for task in self.tasks)

    @property
    def is_of_one_task(self) -> bool:
        """Whether its tasks are one task at several settings, ranked on one score."""
        return len({(task.spec.task, task.measure) for task in self.tasks}) == 1

    @property
    def varied_setting(self) -> str | None:
        """The one numeric setting in which the tasks differ, if they are otherwise the same."""
        if not self.is_of_one_task:
            return None
        settings = pd.DataFrame(task.spec.task_settings for task in self.tasks)
        varied = settings.loc[:, settings.astype(str).nunique() > 1]
        return varied.columns[0] if varied.shape[1] == varied.select_dtypes("number").shape[1] == 1 else None

    def estimates(self, name: str, key: str) -> dict[TaskComparison, Estimate]:
        """A method's or a control's score on each task on which it has one."""
        results = ((task, result) for task in self.tasks for result in (*task.winners, *task.controls))
        found = {task: task.estimate(result, key) for task, result in results if result.name == name}
        return {task: score for task, score in found.items() if score}

    def ranking(self) -> list[dict[str, Any]]:
        """The standings as `--json` prints them."""
        return [
            {
                "method": standing.name,
                "rank": standing.rank,
                "tied_with": standing.tied_with,
                "searches": standing.searches,
            }
            | _gap_as_json(standing.gap)
            for standing in self.standings
        ]

    def _mean_ranks(self) -> pd.DataFrame:
        """Each method's mean rank and that mean's bounds, over the tasks on which it ran.

        Equals split their ranks, and a task with fewer methods is stretched to the same range as the others.
        """
        places = pd.DataFrame(
            (task.name, own.name, own.title, own.value is not None, own.searches, own.rank, *own.bounds)
            for task in self.tasks
            for own in task.standings
        ).set_axis(["task", "name", "title", "has_result", "searches", "rank", "best", "worst"], axis=1)
        methods, on_task = places["name"].nunique(), places.groupby("task")["rank"]
        stretch = (methods - 1) / (on_task.transform("size") - 1).where(lambda rivals: rivals > 0)
        places["rank"] = on_task.rank()
        ranks = ["rank", "best", "worst"]
        places[ranks] = 1 + (places[ranks] - 1).mul(stretch, axis=0)
        how = {"title": "last", "has_result": "any", "searches": "min"} | dict.fromkeys(ranks, "mean")
        table = (
            places.groupby("name", sort=False)
            .agg(how)
            .fillna({"rank": (1 + methods) / 2, "best": 1, "worst": methods})
        )
        return table.assign(order=table["rank"].round(9).where(table["has_result"], math.inf)).sort_values(
            "order", kind="stable"
        )

    def _leads(self, one: str, other: str) -> bool:
        shared = [task for task in self.tasks if {one, other} <= {winner.name for winner in task.contestants}]
        return 2 * sum((one, other) in task.leads for task in shared) > len(shared)


def _gap_as_json(gap: Gap | None) -> dict[str, Any]:
    if gap is None:
        return {}
    return {"ratio" if gap.is_ratio else "difference": {"value": gap.value, "low": gap.low, "high": gap.high}}
