"""The differences between winners and controls, paired by search or by seed."""

from collections.abc import Iterator, Mapping

from bisweep.orchestrator.analysis.comparison import Pair, TaskComparison
from bisweep.orchestrator.analysis.contrasts import against_frozen, against_others, gain_kept
from bisweep.orchestrator.analysis.statistics import Difference
from bisweep.orchestrator.report.captions import caption
from bisweep.orchestrator.report.tables.cells import Cell, count, interval, named, per_cent
from bisweep.orchestrator.report.tables.table import ReportTable, Rows


def differences(task: TaskComparison) -> Iterator[ReportTable]:
    titles, cells = _cells(task, {key: against_others(task, key) for key in task.shown_scores})
    if not cells:
        return
    columns, leader = ["minus", *titles, "searches" if task.is_tested else "seeds"], next(iter(cells))[0]
    rows: Rows = [[named(first), named(second), *own] for (first, second), own in cells.items()]
    leading = [[*rest, first] for first, *rest in rows if first == named(leader)]
    about = caption("differences", task, leader)
    yield ReportTable("differences", about, [*columns, "method"], leading, csv_only=1)
    if len(rows) > len(leading):
        about = caption("differences_all", task)
        yield ReportTable("differences_all", about, ["method", *columns], rows, folded=True)


def frozen_v(task: TaskComparison) -> Iterator[ReportTable]:
    titles, cells = _cells(task, {key: against_frozen(task, key) for key in task.shown_scores})
    if rows := [[named(pair[0]), *own, per_cent(gain_kept(task, *pair))] for pair, own in cells.items()]:
        columns = ["method", *titles, "seeds", "gain kept (%)"]
        yield ReportTable("frozen_v", caption("frozen_v", task), columns, rows)


def _cells(
    task: TaskComparison, by_key: Mapping[str, Mapping[Pair, Difference | None]]
) -> tuple[list[str], dict[Pair, list[Cell]]]:
    """Return the test scores' titles, and for each pair a cell for each and one for their number of seeds."""
    keys, cells = [key for key in by_key if key in task.test_keys], {}
    for pair in by_key[task.measure]:
        if any(found := [by_key[key][pair] for key in keys]):
            cells[pair] = [*map(interval, found), count(max(own.seeds for own in found if own))]
    return [*map(task.display.title, keys)], cells
