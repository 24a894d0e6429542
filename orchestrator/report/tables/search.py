"""The tables of the search itself, and of smaller budgets. Nothing here reads a test score."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bisweep.orchestrator.analysis.budgets import RanksByBudget, is_adaptive
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.report.captions import caption
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell, count, mean_of, named, number, per_cent
from bisweep.orchestrator.report.tables.table import ReportTable, Rows
from bisweep.search_spaces.axes import Axis, Multiple, Range
from bisweep.search_spaces.method_space import show

STATUSES = ("finished", "pruned", "diverged", "failed")
Importances = Mapping[MethodResult, Mapping[str, float]]


def axis_title(name: str, axis: Axis) -> str:
    return f"{name} / {axis.of}" if isinstance(axis, Multiple) else name


def drawn(run: Run, name: str, axis: Axis) -> Any:
    """Return the run's place on an axis: its setting, or for a multiple its factor."""
    return run.proposal[name] if isinstance(axis, Multiple) else run.settings[name]


def trials(task: TaskComparison) -> ReportTable:
    rows: Rows = []
    for winner in task.winners:
        runs, planned = winner.trials, winner.sweep.spec.groups[winner.group].trials * len(winner.searches)
        left = [count(max(0, planned - sum(run.status != "unfinished" for run in runs)))]
        again = winner.sweep.confirmations(winner.group)
        cost = number(sum(run.metrics.get("oracle_cost") or 0.0 for run in (*runs, *again)))
        rows.append([named(winner), count(planned), *_counts(runs), count(len(again)), cost])
        rows[-1] += left if task.unfinished else []
    columns = ["method", "trials", *STATUSES, "confirming runs", "oracle cost"]
    return ReportTable("trials", caption("trials"), columns + (["to come"] if task.unfinished else []), rows)


def settings(task: TaskComparison) -> Iterator[ReportTable]:
    """Tabulate each winner's settings, with the figures that chose it."""
    keys = [*dict.fromkeys([task.criterion, task.spec.criterion.own])]
    confirmed = any(winner.sweep.confirmations(winner.group) for winner in task.winners)
    rows: Rows = []
    for winner in task.in_order:
        if chosen := winner.chosen:
            cells = [number(winner.final_value(chosen, key)) for key in keys]
            if confirmed:
                best = next(iter(task.spec.criterion.ranked(winner.trials)), chosen)
                cells.append(mean_of(winner.confirmed(task.criterion)))
                cells.append(number(winner.final_value(best, keys[0])))
            rows.append([named(winner), *cells, winner.searched_settings(chosen)])
    columns = ["method", *map(task.display.title, keys)]
    columns += ["confirmed", "best single trial"] if confirmed else []
    if rows:
        yield ReportTable("settings", caption("settings", task, confirmed), [*columns, "settings"], rows)


def stopped(task: TaskComparison) -> Iterator[ReportTable]:
    """Tabulate the crashes, and the runs whose loss leaves a mean short of seeds."""
    reasons = Counter(
        (result, run.role, run.status, run.stop_reason)
        for result in (*task.winners, *task.frozen.values(), *task.controls)
        for run in (*result.trials, *result.runs)
        if run.status == "failed" or (run.status == "diverged" and run.role != "search")
    )
    rows: Rows = [
        [named(result), role, status, reason, count(runs)]
        for (result, role, status, reason), runs in reasons.items()
    ]
    if rows:
        yield ReportTable("stopped", caption("stopped"), ["method", "role", "status", "reason", "runs"], rows)


def importance(importances: Importances) -> Iterator[ReportTable]:
    rows: Rows = [
        [named(winner), name, per_cent(share)]
        for winner, shares in importances.items()
        for name, share in shares.items()
    ]
    if rows:
        columns = ["method", "setting", "importance (%)"]
        yield ReportTable("importance", caption("importance"), columns, rows, folded=True)


def sensitivity(task: TaskComparison) -> Iterator[ReportTable]:
    rows: Rows = []
    keys = [*dict.fromkeys([task.criterion, task.spec.criterion.own])]
    for winner in task.winners:
        listed = {name: axis for name, axis in winner.searched.items() if not isinstance(axis, Range)}
        for name, axis in listed.items():
            for value in axis.values:
                at = [run for run in winner.trials if drawn(run, name, axis) == value]
                best = next(iter(task.spec.criterion.ranked(at)), None)
                scores = (number(winner.final_value(best, key)) for key in keys)
                shown = show(value) if isinstance(value, str | bool) else show(value).replace("-", "−")
                rows.append([named(winner), axis_title(name, axis), shown, *scores, *_counts(at)])
    if rows:
        first, *others = map(task.display.title, keys)
        titles = [f"best {first}", *(f"its {own}" for own in others)]
        columns = ["method", "setting", "value", *titles, *STATUSES]
        yield ReportTable("sensitivity", caption("sensitivity"), columns, rows, folded=True)


def ranks(task: TaskComparison, found: RanksByBudget) -> ReportTable:
    rows: Rows = [
        [named(own), *map(_ranked, values, found.ranks[own])] for own, values in found.values.items()
    ]
    if found.spent == "trials":
        for row, winner in zip(rows, found.values, strict=True):
            row.insert(1, count(winner.sweep.spec.groups[winner.group].trials))
        columns = ["method", "trials", *(f"n = {n:.0f}" for n in found.budgets)]
        about = caption("ranks_by_trials", task, is_adaptive(task))
        return ReportTable("ranking_by_budget", about, columns, rows, folded=True)
    stem, unit = ("cost", "passes") if found.spent == "oracle_cost" else ("seconds", "seconds")
    columns = ["method", *(f"{float(f'{budget:.3g}'):g} {unit}" for budget in found.budgets)]
    return ReportTable(f"ranking_by_{stem}", caption("ranks_by_work", task, unit), columns, rows, folded=True)


def _ranked(value: float | None, rank: float | None) -> Cell:
    if value is None:
        return EMPTY
    return Cell(number(value).text + (f" ({rank})" if rank else ""), {"value": value, "rank": rank})


def _counts(runs: Sequence[Run]) -> list[Cell]:
    return [count(sum(run.status == status for run in runs)) for status in STATUSES]
