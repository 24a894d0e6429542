"""The tables of the search itself. Nothing here reads a test score."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from bisweep.orchestrator.record.trial import Run
from bisweep.orchestrator.report.data import Entry, Findings, title
from bisweep.orchestrator.report.exhibits import Rows, Table
from bisweep.orchestrator.report.statistics import best_in_order, median_best
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell, count, number
from bisweep.search_spaces import Axis, Multiple, Range, parse_axis
from bisweep.search_spaces.axes import is_varied
from bisweep.search_spaces.method_space import show
from bisweep.settings import Value

STATUSES = ("finished", "pruned", "diverged", "failed")


def varied_axes(findings: Findings, group: str) -> dict[str, Axis]:
    axes = findings.plan["groups"][group]["axes"]
    return {name: parse_axis(written) for name, written in axes.items() if is_varied(parse_axis(written))}


def axis_title(name: str, axis: Axis) -> str:
    return f"{name} / {axis.of}" if isinstance(axis, Multiple) else name


def drawn(run: Run, name: str, axis: Axis) -> Any:
    """The run's place on an axis: its setting, or for a multiple its factor."""
    return run.proposal[name] if isinstance(axis, Multiple) else run.settings[name]


def _best_of(findings: Findings, runs: Sequence[Run]) -> float | None:
    return [None, *best_in_order([findings.final_value(run) for run in runs], findings.plan["maximise"])][-1]


def trials(findings: Findings) -> Table:
    rows: Rows = []
    for entry in findings.winners:
        runs, planned = findings.trials(entry.name), findings.plan["groups"][entry.name]["trials"]
        ended = _counts(runs)
        left = [count(max(0, planned - sum(run.status != "unfinished" for run in runs)))]
        cost = sum(run.metrics.get("oracle_cost") or 0.0 for run in runs)
        rows.append(
            [entry.name, count(planned), *ended, *(left if findings.unfinished else ()), number(cost)]
        )
    columns = ["method", "trials", *STATUSES, *(["to come"] if findings.unfinished else ()), "oracle cost"]
    return Table(
        "trials", "The trials that each method had, how they ended, and their total cost.", columns, rows
    )


def settings(findings: Findings) -> Iterator[Table]:
    rows: Rows = [
        [
            entry.label,
            _assignments(entry.chosen, varied_axes(findings, entry.name)) or "(nothing was searched)",
        ]
        for entry in findings.winners
        if entry.chosen
    ]
    if rows:
        caption = "Each winner's value of the settings that were searched. Its file in winners/ has them all."
        yield Table("settings", caption, ["method", "settings"], rows)


def stopped(findings: Findings) -> Iterator[Table]:
    """Crashes, and the runs whose loss leaves a mean short of seeds."""
    entries = (*findings.winners, *findings.frozen.values(), *findings.controls)
    diverged = [run for entry in entries for run in entry.runs if run.status == "diverged"]
    reasons = Counter(
        (run.group, run.role, run.status, run.stop_reason) for run in findings.results.failures() + diverged
    )
    if reasons:
        rows: Rows = [[*reason, count(runs)] for reason, runs in reasons.items()]
        caption = "Runs that crashed, and runs after selection that diverged. No mean includes them."
        yield Table("stopped", caption, ["method", "role", "status", "reason", "runs"], rows)


def sensitivity(findings: Findings) -> Iterator[Table]:
    rows: Rows = []
    for entry in findings.winners:
        for name, axis in varied_axes(findings, entry.name).items():
            runs = findings.trials(entry.name)
            for value in () if isinstance(axis, Range) else axis.values:
                at = [run for run in runs if drawn(run, name, axis) == value]
                shown = show(value) if isinstance(value, str | bool) else show(value).replace("-", "−")
                rows.append(
                    [entry.name, axis_title(name, axis), shown, number(_best_of(findings, at)), *_counts(at)]
                )
    if rows:
        caption = (
            "The best finished trial at each listed value of each setting, and how the trials there ended."
        )
        columns = ["method", "setting", "value", f"best {title(findings.criterion)}", *STATUSES]
        yield Table("sensitivity", caption, columns, rows, folded=True)


def by_budget(findings: Findings) -> list[tuple[Entry, list[float | None]]]:
    """For each winner, what its search reaches with 1, 2, … trials. Empty if nothing was searched."""
    # TPE's later trials depend on its earlier ones, so they cannot be shuffled.
    reach = best_in_order if findings.plan["search"] == "tpe" else median_best
    found = []
    for entry in findings.winners:
        values = [
            findings.final_value(run) for run in findings.trials(entry.name) if run.status != "unfinished"
        ]
        if any(value is not None for value in values):
            found.append((entry, reach(values, findings.plan["maximise"])))
    return found if any(len(values) > 1 for _, values in found) else []


def budget_caption(findings: Findings) -> str:
    if findings.plan["search"] == "tpe":
        text = f"The best {title(findings.criterion)} among each method's first n trials."
    else:
        text = f"The best {title(findings.criterion)} among n of each method's trials"
        text += " (the median over all ways to choose them)."
    text += " A trial that diverged or failed is spent, and gives no result."
    if any(run.status == "pruned" for run in findings.results.trials):
        text += (
            " So is a pruned one, whose end is unknown: these values are pessimistic, most of all at small "
            "n. --no-prune gives exact ones."
        )
    return text


def ranking(findings: Findings) -> Iterator[Table]:
    reached = by_budget(findings)
    if len(reached) < 2:
        return
    most = max(len(values) for _, values in reached)
    budgets = [*(n for power in range(6) for digit in (1, 2, 5) if (n := digit * 10**power) < most), most]
    columns = {budget: [values[:budget][-1] for _, values in reached] for budget in budgets}
    columns = {budget: column for budget, column in columns.items() if set(column) != {None}}
    pruned = [any(run.status == "pruned" for run in findings.trials(entry.name)) for entry, _ in reached]
    sign = -1 if findings.plan["maximise"] else 1
    rows: Rows = [[entry.name, count(len(values))] for entry, values in reached]
    for column in columns.values():
        # A method that has no value because its trials diverged is last. One that was pruned may be first.
        unknown = any(value is None and cut for value, cut in zip(column, pruned, strict=True))
        for row, value in zip(rows, column, strict=True):
            if value is None:
                row.append(EMPTY)
            elif unknown:
                row.append(Cell(number(value).text, {"value": value, "rank": None}))
            else:
                rank = 1 + sum(other is not None and sign * other < sign * value for other in column)
                row.append(Cell(f"{number(value).text} ({rank})", {"value": value, "rank": rank}))
    caption = (
        f"{budget_caption(findings)} In brackets, the rank; there is none where pruning hides a method's "
        "value. A method with fewer than n trials keeps its best."
    )
    yield Table("ranking_by_budget", caption, ["method", "trials", *(f"n = {n}" for n in columns)], rows)


def _counts(runs: Sequence[Run]) -> list[Cell]:
    return [count(sum(run.status == status for run in runs)) for status in STATUSES]


def _assignments(run: Run, axes: dict[str, Axis]) -> str:
    return ", ".join(f"{name} = {short(run.settings[name])}" for name in axes)


def short(value: Value) -> str:
    return show(float(f"{value:.4g}")) if isinstance(value, float) else str(value)
