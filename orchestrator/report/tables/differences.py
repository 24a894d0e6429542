"""The differences between winners and controls, paired by seed."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

from bisweep.orchestrator.report.contender import Contender
from bisweep.orchestrator.report.data import Contest
from bisweep.orchestrator.report.ranking import gap
from bisweep.orchestrator.report.statistics import beyond_noise
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell, count, interval, named
from bisweep.orchestrator.report.tables.table import ReportTable, Rows

_INTERVALS = (
    "The mean difference over shared seeds, with its own 95% t interval. It is bold if it stands after "
    "the correction for the number of comparisons."
)
Pair = tuple[Contender, Contender]


def differences(task: Contest) -> Iterator[ReportTable]:
    scored = [each for each in task.by_criterion if each.finished]
    if not scored or not task.test_keys:
        return
    among, against = (
        list(combinations(scored, 2)),
        [(each, control) for each in scored for control in task.controls],
    )
    cells = _gaps(task, among, len(scored) - 1) | _gaps(task, against)
    rows: Rows = [[named(first), named(second), *own] for (first, second), own in cells.items()]
    columns = ["method", "minus", *task.test_titles, "seeds"]
    if leading := [row for row, (first, _) in zip(rows, cells, strict=True) if first is scored[0]]:
        criterion = task.display.title(task.criterion)
        caption = f"The best winner on {criterion}, minus each other winner and each control."
        yield ReportTable("differences", f"{caption} {_INTERVALS}", columns, leading)
    if len(rows) > len(leading):
        yield ReportTable("differences_all", f"Every pair. {_INTERVALS}", columns, rows, folded=True)


def frozen_v(task: Contest) -> Iterator[ReportTable]:
    pairs = ((each, task.frozen[each.name]) for each in task.winners if each.name in task.frozen)
    cells = _gaps(task, [(winner, frozen) for winner, frozen in pairs if winner.finished and frozen.finished])
    if rows := [[named(pair[0]), *own, _gain_kept(task, *pair)] for pair, own in cells.items()]:
        caption = (
            f"What learning v is worth: each winner minus the same settings with v frozen. {_INTERVALS} "
            f"The last column is the share of the winner's gain in {task.display.title(task.criterion)}, "
            "from step 0, that remains with v frozen."
        )
        yield ReportTable("frozen_v", caption, ["method", *task.test_titles, "seeds", "gain kept (%)"], rows)


def _gaps(task: Contest, pairs: Sequence[Pair], rivals: float = math.inf) -> dict[Pair, list[Cell]]:
    """A cell for each test score, and one for the number of shared seeds."""
    cells: dict[Pair, list[Cell]] = {pair: [] for pair in pairs}
    for key in task.test_keys:
        gaps = {pair: gap(task, *pair, key) for pair in pairs}
        clear = beyond_noise(gaps, rivals)
        for pair in pairs:
            cells[pair].append(interval(gaps[pair], pair in clear))
    for first, second in pairs:
        shared = {run.seed for run in first.finished} & {run.seed for run in second.finished}
        cells[first, second].append(count(len(shared)))
    return cells


def _gain_kept(task: Contest, winner: Contender, frozen: Contender) -> Cell:
    key, sign = task.criterion, 1 if task.outline.maximise else -1
    gains = []
    for each in (winner, frozen):
        curves = zip(each.finished, each.curves, strict=False)
        ends = {run.seed: (curve[0][1].get(key), curve[-1][1].get(key)) for run, curve in curves}
        gains.append(
            {seed: sign * (b - a) for seed, (a, b) in ends.items() if a is not None and b is not None}
        )
    whole, kept = (sum(each[seed] for seed in gains[0].keys() & gains[1].keys()) for each in gains)
    return (
        Cell(f"{kept / whole * 100:z.0f}".replace("-", "−"), {"": kept / whole * 100}) if whole > 0 else EMPTY
    )
