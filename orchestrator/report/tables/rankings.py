"""The ranking on one task, and over several."""

from collections.abc import Iterator, Sequence

from bisweep.orchestrator.report.data import Contest
from bisweep.orchestrator.report.ranking import Standing, rank_task, rank_tasks
from bisweep.orchestrator.report.tables.cells import (
    EMPTY,
    Cell,
    count,
    estimate,
    named,
    number,
    span,
)
from bisweep.orchestrator.report.tables.table import ReportTable, Rows


def ranking(task: Contest) -> Iterator[ReportTable]:
    standings, by_name = rank_task(task), {each.name: each for each in task.winners}
    if len(standings) < 2:
        return
    rows: Rows = [
        [
            count(each.rank),
            named(by_name[each.name]),
            estimate(list(task.scores(by_name[each.name]).values())),
            span(*each.bounds),
            _against_the_first(each, standings[0]),
        ]
        for each in standings
    ]
    caption = (
        "The ranking, with mean ± standard error. The possible ranks are those that the clear differences "
        "leave open, at 95% confidence for each method."
    )
    columns = ["rank", "method", task.display.title(task.measure), "possible ranks", "against the first"]
    yield ReportTable("ranking", caption, columns, rows)


def overall(tasks: Sequence[Contest]) -> ReportTable:
    standings = rank_tasks(tasks)
    places = [{each.name: each for each in rank_task(task)} for task in tasks]
    rows: Rows = [
        [
            count(each.rank),
            Cell(each.title, key=each.name),
            number(each.value, 3),
            span(*each.bounds),
            _against_the_first(each, standings[0]),
            *(_placed(task.get(each.name)) for task in places),
        ]
        for each in standings
    ]
    caption = (
        "The ranking over all tasks, then each task's mean score and rank. The possible mean ranks are those "
        "that the clear differences leave open, at 95% confidence for each method. A method "
        "is ranked on the tasks on which it ran."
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
