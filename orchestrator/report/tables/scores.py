"""The tables of the final runs: the scores of winners and controls, and their time and memory."""

from collections.abc import Iterator, Sequence

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.report.captions import caption
from bisweep.orchestrator.report.tables.cells import Cell, count, estimate, mean_of, named, number
from bisweep.orchestrator.report.tables.table import ReportTable, Rows
from bisweep.tasks.display import RETRAINED, ScoreTable, Shares, bare

_MEBIBYTE = 2**20


def results(task: TaskComparison) -> Iterator[ReportTable]:
    """Tabulate the scores that the verdict rests on."""
    if not task.is_tested:
        yield _over_seeds(task, "results", task.controls)
        return
    rows = [_row(task, result, task.shown_scores) for result in (*task.in_order, *task.controls)]
    columns = ["method", *map(task.display.title, task.shown_scores), "searches"]
    yield ReportTable("results", caption("results", task), columns, rows, [len(task.winners)])


def recommended(task: TaskComparison) -> Iterator[ReportTable]:
    if task.is_tested:
        yield _over_seeds(task, "recommended", ())


def _over_seeds(task: TaskComparison, stem: str, controls: Sequence[MethodResult]) -> ReportTable:
    listed = [
        result for winner in task.in_order for result in (winner, task.frozen.get(winner.name)) if result
    ]
    rows: Rows = [
        [
            named(result),
            *(_on_its_seeds(task, result, key) for key in task.shown_scores),
            _seeds(result),
            *(mean_of(result.by_seed(key).values()) for key in ("oracle_cost", "seconds")),
            number(result.final_value(result.chosen, task.criterion)),
        ]
        for result in (*listed, *controls)
    ]
    titles, criterion = [*map(task.display.title, task.shown_scores)], task.display.title(task.criterion)
    criterion += " in the search" if criterion in titles else ""
    columns = ["method", *titles, "seeds", "oracle cost", "seconds", criterion]
    return ReportTable(stem, caption(stem, task), columns, rows, [len(listed)], csv_only=3)


def time_and_memory(task: TaskComparison) -> Iterator[ReportTable]:
    rows: Rows = [
        [
            named(winner),
            mean_of(winner.by_seed("seconds").values()),
            mean_of([run.peak_memory / _MEBIBYTE for run in winner.finished if run.peak_memory]),
            mean_of([run.steps for run in winner.finished]),
            mean_of(winner.by_seed("oracle_cost").values()),
            _seeds(winner),
        ]
        for winner in task.in_order
        if winner.finished
    ]
    if rows:
        columns = ["method", "seconds", "peak memory (MiB)", task.display.steps, "oracle cost", "seeds"]
        yield ReportTable("time_and_memory", caption("time_and_memory", task), columns, rows)


def declared(task: TaskComparison) -> Iterator[ReportTable]:
    """Yield the tables that the task declares."""
    for view in task.display.views:
        if isinstance(view, Shares):
            yield from _shares(task, view)
        if isinstance(view, ScoreTable) and any(f"test_{name}" in task.test_keys for name in view.scores):
            yield _score_table(task, view)


def _score_table(task: TaskComparison, view: ScoreTable) -> ReportTable:
    plain = [*task.controls, *(winner for winner in task.winners if winner.method in view.baselines)]
    keys = [f"test_{name}" for own in view.scores for name in (RETRAINED + own, own)]
    keys = [key for key in keys if bare(key) in view.scores or key in task.test_keys]
    rows = [_row(task, result, keys) for result in plain]
    rows += [_row(task, winner, keys, view.prefix) for winner in task.winners if winner not in plain]
    titles = [task.display.title(bare(key)) for key in keys]
    columns = ["method", *titles, "searches" if task.is_tested else "seeds"]
    return ReportTable(view.name, caption("view_scores", view, task), columns, rows, [len(plain)])


def _shares(task: TaskComparison, view: Shares) -> Iterator[ReportTable]:
    if winners := [winner for winner in task.winners if winner.finished and winner.keys_from(view.prefix)]:
        rows: Rows = [
            [key.removeprefix(view.prefix), *(mean_of(winner.by_seed(key).values()) for winner in winners)]
            for key in winners[0].keys_from(view.prefix)
        ]
        columns = [view.of, *(winner.name for winner in winners)]
        yield ReportTable(view.name, caption("view_shares", view), columns, rows)


def earlier_winners(task: TaskComparison) -> Iterator[ReportTable]:
    rows: Rows = []
    for winner in task.winners:
        for runs in winner.sweep.earlier_winners(winner.group):
            scores = ([winner.final_value(run, key) for run in runs] for key in task.test_keys)
            cells = (mean_of([value for value in values if value is not None]) for values in scores)
            chosen = runs[0]
            selected_on = number(winner.value(chosen, task.criterion))
            rows.append([named(winner), selected_on, *cells, winner.searched_settings(chosen)])
    if rows:
        columns = ["method", task.display.title(task.criterion), *task.test_titles, "settings"]
        yield ReportTable("earlier_winners", caption("earlier_winners"), columns, rows)


def score(task: TaskComparison, result: MethodResult, key: str) -> Cell:
    """Return a score as the verdict has it, in bold if that is clearly the best."""
    first = task.standings[0]
    is_first = (key, result.name) == (task.measure, first.name)
    is_best = is_first and bool(task.resolution) and not first.tied_with
    return estimate(task.estimate(result, key), bold=is_best)


def _row(task: TaskComparison, result: MethodResult, keys: Sequence[str], prefix: str = "") -> list[Cell]:
    replicates = count(len(result.searches)) if task.is_tested and not result.is_control else _seeds(result)
    return [named(result, prefix), *(score(task, result, key) for key in keys), replicates]


def _on_its_seeds(task: TaskComparison, result: MethodResult, key: str) -> Cell:
    if result.chosen is None and key == task.measure:
        return Cell("no trial finished")
    if task.scored or key.startswith("test_"):
        return mean_of(result.by_seed(key).values())
    if result.chosen and result.chosen.status == "unfinished":
        return Cell(f"{number(result.value(result.chosen, key)).text} at step {result.chosen.steps}")
    return estimate(task.estimate(result, key))


def _seeds(result: MethodResult) -> Cell:
    finished, tried = len(result.finished), len(result.runs)
    return Cell(str(tried) if finished == tried else f"{finished} of {tried}", {"": finished, "tried": tried})
