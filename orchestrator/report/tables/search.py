"""The tables of the search itself, and of smaller budgets. Nothing here reads a test score."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bisweep.orchestrator.analysis.budgets import RanksByBudget, is_adaptive
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell, count, named, number
from bisweep.orchestrator.report.tables.table import ReportTable, Rows
from bisweep.search_spaces.axes import Axis, Multiple, Range
from bisweep.search_spaces.method_space import show

STATUSES = ("finished", "pruned", "diverged", "failed")
IMPORTANCE = (
    "Which settings mattered: each one's share of what set a method's best trials apart from its others "
    "(Optuna's PED-ANOVA). It depends on the ranges searched, and is rough with few trials."
)
Importances = Mapping[MethodResult, Mapping[str, float]]


def axis_title(name: str, axis: Axis) -> str:
    return f"{name} / {axis.of}" if isinstance(axis, Multiple) else name


def drawn(run: Run, name: str, axis: Axis) -> Any:
    """The run's place on an axis: its setting, or for a multiple its factor."""
    return run.proposal[name] if isinstance(axis, Multiple) else run.settings[name]


def trials(task: TaskComparison) -> ReportTable:
    rows: Rows = []
    for winner in task.winners:
        runs, planned = winner.trials, winner.sweep.spec.groups[winner.group].trials * len(winner.searches)
        left = [count(max(0, planned - sum(run.status != "unfinished" for run in runs)))]
        cost = number(sum(run.metrics.get("oracle_cost") or 0.0 for run in runs))
        rows.append([named(winner), count(planned), *_counts(runs), *(left if task.unfinished else ()), cost])
    columns = ["method", "trials", *STATUSES, *(["to come"] if task.unfinished else ()), "oracle cost"]
    caption = "The trials that each method had, how they ended, and their total cost."
    return ReportTable("trials", caption, columns, rows)


def settings(task: TaskComparison) -> Iterator[ReportTable]:
    rows: Rows = [[named(each), each.searched_settings(each.chosen)] for each in task.winners if each.chosen]
    if rows:
        caption = "Each winner's value of the settings that were searched. Its file in winners/ has them all."
        yield ReportTable("settings", caption, ["method", "settings"], rows)


def stopped(task: TaskComparison) -> Iterator[ReportTable]:
    """Crashes, and the runs whose loss leaves a mean short of seeds."""
    reasons = Counter(
        (each, run.role, run.status, run.stop_reason)
        for each in (*task.winners, *task.frozen.values(), *task.controls)
        for run in (*each.trials, *each.runs)
        if run.status == "failed" or (run.status == "diverged" and run.role != "search")
    )
    rows: Rows = [
        [named(each), role, status, reason, count(runs)]
        for (each, role, status, reason), runs in reasons.items()
    ]
    if rows:
        caption = "Runs that crashed, and runs after selection that diverged. No mean includes them."
        yield ReportTable("stopped", caption, ["method", "role", "status", "reason", "runs"], rows)


def importance(importances: Importances) -> Iterator[ReportTable]:
    rows: Rows = [
        [named(winner), name, Cell(f"{100 * share:.0f}", {"": 100 * share})]
        for winner, shares in importances.items()
        for name, share in shares.items()
    ]
    if rows:
        yield ReportTable(
            "importance", IMPORTANCE, ["method", "setting", "importance (%)"], rows, folded=True
        )


def sensitivity(task: TaskComparison) -> Iterator[ReportTable]:
    rows: Rows = []
    choose = max if task.spec.criterion.maximise else min
    for winner in task.winners:
        for name, axis in winner.searched.items():
            for value in () if isinstance(axis, Range) else axis.values:
                at = [run for run in winner.trials if drawn(run, name, axis) == value]
                ends = (winner.final_value(run, task.criterion) for run in at)
                best = number(choose((end for end in ends if end is not None), default=None))
                shown = show(value) if isinstance(value, str | bool) else show(value).replace("-", "−")
                rows.append([named(winner), axis_title(name, axis), shown, best, *_counts(at)])
    if rows:
        caption = (
            "The best finished trial at each listed value of each setting, and how the trials there ended."
        )
        columns = ["method", "setting", "value", f"best {task.display.title(task.criterion)}", *STATUSES]
        yield ReportTable("sensitivity", caption, columns, rows, folded=True)


def tuning_caption(task: TaskComparison) -> str:
    text = f"The best {task.display.title(task.criterion)} among "
    if is_adaptive(task):
        text += "each method's first n trials."
    else:
        text += "n of each method's trials (the median over all ways to choose them)."
    text += " A trial that diverged or failed is spent, and gives no result."
    if any(run.status == "pruned" for winner in task.winners for run in winner.trials):
        text += (
            " So is a pruned one, whose end is unknown: these values are pessimistic, most of all at small "
            "n. --no-prune gives exact ones."
        )
    return text


def ranking(task: TaskComparison, ranks: RanksByBudget) -> ReportTable:
    rows: Rows = [
        [named(each), *map(_ranked, values, ranks.ranks[each])] for each, values in ranks.values.items()
    ]
    if ranks.spent == "trials":
        caption = (
            f"{tuning_caption(task)} In brackets, the rank; there is none where pruning hides a method's "
            "value. A method with fewer than n trials keeps its best."
        )
        for row, each in zip(rows, ranks.values, strict=True):
            row.insert(1, count(sum(run.status != "unfinished" for run in each.trials)))
        columns = ["method", "trials", *(f"n = {n:.0f}" for n in ranks.budgets)]
        return ReportTable("ranking_by_budget", caption, columns, rows, folded=True)
    stem, unit = ("cost", "passes") if ranks.spent == "oracle_cost" else ("seconds", "seconds")
    caption = (
        f"Each winner's mean {task.display.title(task.curve_key)}, and its rank, after so many {unit}. "
        "The winners were tuned for the whole budget, and one that has ended keeps its last value."
    )
    columns = ["method", *(f"{float(f'{budget:.3g}'):g} {unit}" for budget in ranks.budgets)]
    return ReportTable(f"ranking_by_{stem}", caption, columns, rows, folded=True)


def _ranked(value: float | None, rank: float | None) -> Cell:
    if value is None:
        return EMPTY
    return Cell(number(value).text + f" ({rank})" * (rank is not None), {"value": value, "rank": rank})


def _counts(runs: Sequence[Run]) -> list[Cell]:
    return [count(sum(run.status == status for run in runs)) for status in STATUSES]
