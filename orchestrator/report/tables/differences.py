"""The differences between winners and controls, paired by search or by seed."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from bisweep.orchestrator.analysis.comparison import Pair, TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell, count, interval, named
from bisweep.orchestrator.report.tables.table import ReportTable, Rows

_INTERVALS = (
    "The mean difference over shared {}, with its own 95% t interval. It is bold if it stands after "
    "the correction for the number of comparisons."
)


def differences(task: TaskComparison) -> Iterator[ReportTable]:
    """Winners against controls. Repeated searches set methods against each other in the ranking instead."""
    scored = [winner for winner in task.by_criterion if winner.finished]
    if not scored or not task.test_keys:
        return
    unit = "searches" if task.is_tested else "seeds"
    cells = {} if task.is_tested else _gaps(task, list(combinations(scored, 2)))
    for control in task.controls:
        cells |= _gaps(task, [(winner, control) for winner in scored])
    rows: Rows = [[named(first), named(second), *own] for (first, second), own in cells.items()]
    columns, intervals = ["method", "minus", *task.test_titles, unit], _INTERVALS.format(unit)
    if not task.is_tested:
        intervals += " It holds for the settings that one search found, and not for the methods."
    if leading := [row for row, (first, _) in zip(rows, cells, strict=True) if first is scored[0]]:
        rivals = "each control" if task.is_tested else "each other winner and each control"
        caption = f"The best winner on {task.display.title(task.criterion)}, minus {rivals}. {intervals}"
        yield ReportTable("differences", caption, columns, leading)
    if len(rows) > len(leading):
        yield ReportTable("differences_all", f"Every pair. {intervals}", columns, rows, folded=True)


def frozen_v(task: TaskComparison) -> Iterator[ReportTable]:
    pairs = [(winner, task.frozen[winner.name]) for winner in task.winners if winner.name in task.frozen]
    cells = _gaps(
        task, [(winner, frozen) for winner, frozen in pairs if winner.finished and frozen.finished], True
    )
    if rows := [[named(pair[0]), *own, _gain_kept(task, *pair)] for pair, own in cells.items()]:
        caption = (
            "What learning v is worth: each winner minus the same settings with v frozen. "
            f"{_INTERVALS.format('seeds')} "
            f"The last column is the share of the winner's gain in {task.display.title(task.criterion)}, "
            "from step 0, that remains with v frozen."
        )
        yield ReportTable("frozen_v", caption, ["method", *task.test_titles, "seeds", "gain kept (%)"], rows)


def _gaps(task: TaskComparison, pairs: Sequence[Pair], by_seed: bool = False) -> dict[Pair, list[Cell]]:
    """A cell for each test score, and one for the number of shared searches or seeds."""
    columns = [task.differences(pairs, key, by_seed) for key in task.test_keys]
    cells = {}
    for pair in pairs:
        found = [column[pair] for column in columns]
        shared = max((difference.seeds for difference in found if difference), default=0)
        cells[pair] = [*map(interval, found), count(shared)]
    return cells


def _gain_kept(task: TaskComparison, winner: MethodResult, frozen: MethodResult) -> Cell:
    criterion = task.spec.criterion
    gains = [
        {
            run.seed: criterion.sign * (run.start - criterion.of(run))
            for run in result.finished
            if run.start is not None
        }
        for result in (winner, frozen)
    ]
    whole, kept = (sum(own[seed] for seed in gains[0].keys() & gains[1].keys()) for own in gains)
    return (
        Cell(f"{kept / whole * 100:z.0f}".replace("-", "−"), {"": kept / whole * 100}) if whole > 0 else EMPTY
    )
