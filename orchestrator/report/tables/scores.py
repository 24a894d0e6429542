"""The tables of test scores: winners, controls and earlier winners."""

from collections.abc import Iterator

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell, count, estimate, mean_of, named, number
from bisweep.orchestrator.report.tables.table import ReportTable, Rows
from bisweep.tasks.display import ScoreTable, Shares

_OVER_SEEDS = "Mean ± standard error over the seeds that finished."
_OVER_SEARCHES = (
    "Mean ± standard error over searches, which is geometric for a loss or a norm. Bold marks a "
    "method that is clearly ahead of every other on the verdict's score."
)


def results(task: TaskComparison) -> ReportTable:
    """The scores that the verdict rests on."""
    if not task.is_tested:
        return _over_seeds(
            task, "results", "Winners, each with its v-frozen control if it has one, then the controls."
        )
    rows: Rows = [
        [named(result), *(_score(task, result, key) for key in task.test_keys), _replicates(task, result)]
        for result in (*task.winners, *task.controls)
    ]
    caption = f"The best trial of each search, on test, and then the controls. {_OVER_SEARCHES}"
    return ReportTable(
        "results", caption, ["method", *task.test_titles, "searches"], rows, [len(task.winners)]
    )


def recommended(task: TaskComparison) -> Iterator[ReportTable]:
    if task.is_tested:
        about = (
            "The settings that are recommended for each method: those of the best of its searches' winners."
        )
        yield _over_seeds(task, "recommended", about)


def _over_seeds(task: TaskComparison, stem: str, about: str) -> ReportTable:
    listed = [
        result for winner in task.winners for result in (winner, task.frozen.get(winner.name)) if result
    ]
    criterion = task.display.title(task.criterion)
    rows: Rows = [
        [
            named(result),
            _selected_on(task, result),
            *(mean_of(result.by_seed(key).values()) for key in task.test_keys),
            _seeds(result),
            *(mean_of(result.by_seed(spent).values()) for spent in ("oracle_cost", "seconds")),
        ]
        for result in (*listed, *([] if task.is_tested else task.controls))
    ]
    selected_on = f"{criterion} in the search" if criterion in task.test_titles else criterion
    columns = ["method", selected_on, *task.test_titles, "seeds", "oracle cost", "seconds"]
    caption = f"{about} {_OVER_SEEDS} The {criterion} is that of the trial itself, on its search's seed."
    return ReportTable(stem, caption, columns, rows, [len(listed)])


def declared(task: TaskComparison) -> Iterator[ReportTable]:
    for view in task.display.views:
        if isinstance(view, Shares):
            yield from _shares(task, view)
        if isinstance(view, ScoreTable) and {*(keys := [f"test_{name}" for name in view.scores])} & {
            *task.test_keys
        }:
            plain = [*task.controls, *(winner for winner in task.winners if winner.method in view.baselines)]
            others = [winner for winner in task.winners if winner not in plain]
            rows: Rows = [
                [
                    named(result, prefix),
                    *(_score(task, result, key) for key in keys),
                    _replicates(task, result),
                ]
                for prefix, listed in (("", plain), (view.prefix, others))
                for result in listed
            ]
            unit, means = ("searches", _OVER_SEARCHES) if task.is_tested else ("seeds", _OVER_SEEDS)
            columns = ["method", *map(task.display.title, view.scores), unit]
            yield ReportTable(view.name, f"{view.caption} {means}", columns, rows, [len(plain)])


def _shares(task: TaskComparison, view: Shares) -> Iterator[ReportTable]:
    if winners := [each for each in task.winners if each.finished and each.keys_from(view.prefix)]:
        rows: Rows = [
            [key.removeprefix(view.prefix), *(mean_of(each.by_seed(key).values()) for each in winners)]
            for key in winners[0].keys_from(view.prefix)
        ]
        caption = f"{view.caption} Each is the mean ± standard error at the end of the winner's runs."
        yield ReportTable(view.name, caption, [view.of, *(each.name for each in winners)], rows)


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
        caption = (
            "Earlier winners, which were scored on test before a wider search or an edit displaced them. "
            "Whoever saw these figures may have been led by them."
        )
        columns = ["method", task.display.title(task.criterion), *task.test_titles, "settings"]
        yield ReportTable("earlier_winners", caption, columns, rows)


def _score(task: TaskComparison, result: MethodResult, key: str) -> Cell:
    if not task.is_tested:
        return mean_of(result.by_seed(key).values())
    first = task.standings[0]
    is_clear_best = (
        (key, result.name) == (task.measure, first.name) and bool(task.resolution) and not first.tied_with
    )
    return estimate(task.estimate(result, key), bold=is_clear_best)


def _replicates(task: TaskComparison, result: MethodResult) -> Cell:
    if not task.is_tested or result.is_control:
        return _seeds(result)
    return count(len(result.searches)) if result.searches else EMPTY


def _selected_on(task: TaskComparison, result: MethodResult) -> Cell:
    run = result.chosen
    if run is None:
        return Cell("no trial finished")
    if result.provisional and run.status == "unfinished":
        return Cell(f"{number(result.value(run, task.criterion)).text} at step {run.steps}")
    return number(result.final_value(run, task.criterion))


def _seeds(result: MethodResult) -> Cell:
    finished, tried = len(result.finished), len(result.runs)
    return Cell(str(tried) if finished == tried else f"{finished} of {tried}", {"": finished, "tried": tried})
