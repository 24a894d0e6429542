"""The ranking on one task, and the ranking and the results over several."""

from collections.abc import Iterator
from dataclasses import replace

from bisweep.orchestrator.analysis.comparison import Comparison, Standing, TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.wording import joined
from bisweep.orchestrator.report.captions import caption
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell, count, gap, named, number, span
from bisweep.orchestrator.report.tables.scores import score
from bisweep.orchestrator.report.tables.table import ReportTable, Rows


def ranking(task: TaskComparison) -> Iterator[ReportTable]:
    standings = task.standings
    if len(standings) < 2:
        return
    columns = ["rank", "method", *map(task.display.title, task.both_scores)]
    rows: Rows = [
        [count(own.rank), named(winner), *(score(task, winner, key) for key in task.both_scores)]
        for own, winner in zip(standings, task.contestants, strict=True)
    ]
    if task.is_tested:
        is_ratio = any(own.gap and own.gap.is_ratio for own in standings)
        columns += ["ratio to the first" if is_ratio else "shortfall", "against the first"]
        columns += ["possible ranks", "searches"]
        for row, own in zip(rows, standings, strict=True):
            row += [gap(own.gap), _against(own, standings[0]), span(*own.bounds), count(own.searches)]
    yield ReportTable("ranking", caption("ranking", task), columns, rows)


def overall(comparison: Comparison) -> ReportTable:
    tasks, standings = comparison.tasks, comparison.standings
    places = [{own.name: {"mean": own.value, "rank": own.rank} for own in task.standings} for task in tasks]
    rows: Rows = []
    for own in standings:
        rows.append([count(own.rank), Cell(own.title, key=own.name), number(own.value, 3), span(*own.bounds)])
        rows[-1] += [_against(own, standings[0]), *(Cell("", task.get(own.name, {})) for task in places)]
    columns = ["rank", "method", "mean rank", "possible", "against the first"]
    columns += [f"{task.name}: {task.display.title(task.measure)}" for task in tasks]
    unshown = len(tasks) + (0 if comparison.is_tested else 2)
    return ReportTable("ranking", caption("overall", comparison), columns, rows, csv_only=unshown)


def side_by_side(comparison: Comparison) -> ReportTable:
    """Tabulate each method's scores, with a column for each task or setting, and a verdict below it."""
    tasks, methods = comparison.tasks, comparison.standings
    controls = [own for own in tasks[0].controls if all(task.control(own.name) for task in tasks)]
    listed: list[Standing | MethodResult] = [*methods, *controls]
    rows: Rows = [
        [Cell(own.title, key=own.name), *(_on_task(task, own.name, task.measure) for task in tasks)]
        for own in listed
    ]
    rows.append(["verdict", *(Cell(_verdict(task)) for task in tasks)])
    for own in methods:
        cells = [_on_task(task, own.name, task.own_measure) for task in tasks]
        if any(cell.numbers for cell in cells):
            rows.append([Cell(f"{own.title}, own θ", key=f"{own.name}, own θ"), *cells])
    columns = [f"{task.name}: {task.display.title(task.own_measure or task.measure)}" for task in tasks]
    if comparison.is_of_one_task:
        columns = [task.name.partition("[")[2].removesuffix("]") for task in tasks]
    rules = [len(methods), len(listed), len(listed) + 1]
    return ReportTable("results", caption("side_by_side", comparison), ["method", *columns], rows, rules)


def _on_task(task: TaskComparison, name: str, key: str | None) -> Cell:
    result = next((result for result in (*task.winners, *task.controls) if result.name == name), None)
    if not result or not key:
        return EMPTY
    cell = score(task, result, key)
    if key != task.measure or not task.is_tested or result.is_control or not cell.numbers:
        return cell
    is_behind = (task.standings[0].name, name) in task.leads
    text = f"† {cell.text}" if is_behind else cell.text
    return replace(cell, text=text, numbers={**cell.numbers, "clearly behind": int(is_behind)})


def _verdict(task: TaskComparison) -> str:
    if not task.standings or (first := task.standings[0]).value is None:
        return "no result"
    if not task.is_tested:
        return f"{first.title} leads, untested"
    tied = [own.title for own in task.standings if own.name in first.tied_with]
    return f"{first.title}, not told apart from {joined(tied, 2)}" if tied else f"{first.title} is best"


def _against(own: Standing, first: Standing) -> str:
    if own.value is None:
        return "no result"
    return "" if own is first else "not told apart" if own.name in first.tied_with else "clearly behind"
