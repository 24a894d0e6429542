"""The ranking on one task, and over several."""

from collections.abc import Iterator

from bisweep.orchestrator.analysis.comparison import Comparison, Standing, TaskComparison
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell, count, estimate, gap, named, number, span
from bisweep.orchestrator.report.tables.table import ReportTable, Rows


def ranking(task: TaskComparison) -> Iterator[ReportTable]:
    standings = task.standings
    if len(standings) < 2:
        return
    keys = [task.measure, *filter(None, [task.own_measure])]
    columns = ["rank", "method", *map(task.display.title, keys)]
    rows: Rows = [
        [count(own.rank), named(winner), *(estimate(task.estimate(winner, key)) for key in keys)]
        for own, winner in zip(standings, task.contestants, strict=True)
    ]
    caption = "The ranking of the settings that were found, with mean ± standard error over seeds."
    if task.is_tested:
        is_ratio = any(own.gap and own.gap.is_ratio for own in standings)
        columns += [
            "ratio to the first" if is_ratio else "shortfall",
            "searches",
            "possible ranks",
            "against the first",
        ]
        for row, own in zip(rows, standings, strict=True):
            row += [
                gap(own.gap),
                count(own.searches),
                span(*own.bounds),
                _against_the_first(own, standings[0]),
            ]
        caption = (
            f"The ranking, with {'geometric ' if is_ratio else ''}mean ± standard error over searches. "
            "Each method is "
            "set against the first on the searches that both have, with a 95% interval that holds for "
            "all methods at once. The possible ranks are those that the clear differences leave open."
        )
    yield ReportTable("ranking", caption, columns, rows)


def overall(comparison: Comparison) -> ReportTable:
    tasks, standings = comparison.tasks, comparison.standings
    places = [{own.name: own for own in task.standings} for task in tasks]
    rows: Rows = [
        [
            count(own.rank),
            Cell(own.title, key=own.name),
            number(own.value, 3),
            span(*own.bounds),
            _against_the_first(own, standings[0]),
            *(_placed(task.get(own.name)) for task in places),
        ]
        for own in standings
    ]
    caption = (
        "The ranking over all tasks, then each task's mean score and rank. The possible mean ranks are those "
        "that the clear differences on each task leave open. A method is ranked on the tasks on which it ran."
    )
    columns = ["rank", "method", "mean rank", "possible", "against the first"]
    columns += [f"{task.name}: {task.display.title(task.measure)}" for task in tasks]
    return ReportTable("ranking", caption, columns, rows)


def _against_the_first(own: Standing, first: Standing) -> str:
    if own.value is None:
        return "no result"
    return "" if own is first else "not told apart" if own.name in first.tied_with else "clearly behind"


def _placed(standing: Standing | None) -> Cell:
    if standing is None:
        return EMPTY
    return Cell(
        f"{number(standing.value).text} ({standing.rank})", {"mean": standing.value, "rank": standing.rank}
    )
