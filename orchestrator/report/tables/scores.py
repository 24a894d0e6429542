"""The tables of test scores: winners, controls and earlier winners."""

import statistics
from collections.abc import Iterator
from itertools import combinations

from bisweep.orchestrator.report.contender import Contender
from bisweep.orchestrator.report.data import Contest
from bisweep.orchestrator.report.ranking import favours_first, gap
from bisweep.orchestrator.report.statistics import beyond_noise
from bisweep.orchestrator.report.tables.cells import (
    Cell,
    estimate,
    named,
    number,
)
from bisweep.orchestrator.report.tables.table import ReportTable, Rows
from bisweep.tasks.display import ScoreTable, Shares

_BOLD = (
    "Mean ± standard error over the seeds that finished. Bold marks a winner that is clearly ahead of every "
    "other winner; a column with no bold has no such winner."
)


def results(task: Contest) -> ReportTable:
    listed = [each for winner in task.winners for each in (winner, task.frozen.get(winner.name)) if each]
    best, criterion = _clear_bests(task), task.display.title(task.criterion)
    rows: Rows = [
        [
            named(each),
            _selected_on(task, each),
            *(_score(each, key, best) for key in task.test_keys),
            _seeds(each),
            *(number(_mean(each, spent), 3) for spent in ("oracle_cost", "seconds")),
        ]
        for each in (*listed, *task.controls)
    ]
    columns = [
        "method",
        criterion + " in the search" * (criterion in task.test_titles),
        *task.test_titles,
        "seeds",
        "oracle cost",
        "seconds",
    ]
    caption = (
        f"Winners, each with its v-frozen control if it has one, then the task's controls. {_BOLD} "
        f"The {criterion} is that of seed 0, on which the search ran."
    )
    return ReportTable("results", caption, columns, rows, [len(listed)])


def declared(task: Contest) -> Iterator[ReportTable]:
    for view in task.display.views:
        if isinstance(view, Shares):
            yield from _shares(task, view)
        if isinstance(view, ScoreTable) and {*(keys := [f"test_{name}" for name in view.scores])} & {
            *task.test_keys
        }:
            plain = [*task.controls, *(each for each in task.winners if each.method in view.baselines)]
            others, best = [each for each in task.winners if each not in plain], _clear_bests(task)
            rows: Rows = [
                [named(each, prefix), *(_score(each, key, best) for key in keys), _seeds(each)]
                for prefix, listed in (("", plain), (view.prefix, others))
                for each in listed
            ]
            columns = ["method", *map(task.display.title, view.scores), "seeds"]
            yield ReportTable(view.name, f"{view.caption} {_BOLD}", columns, rows, [len(plain)])


def _shares(task: Contest, view: Shares) -> Iterator[ReportTable]:
    if winners := [each for each in task.winners if each.finished and each.keys_from(view.prefix)]:
        rows: Rows = [
            [key.removeprefix(view.prefix), *(_score(each, key, {}) for each in winners)]
            for key in winners[0].keys_from(view.prefix)
        ]
        caption = f"{view.caption} Each is the mean ± standard error at the end of the winner's runs."
        yield ReportTable(view.name, caption, [view.of, *(each.name for each in winners)], rows)


def earlier_winners(task: Contest) -> Iterator[ReportTable]:
    rows: Rows = []
    for winner in task.winners:
        for runs in winner.sweep.earlier_winners(winner.group):
            scores = ([winner.final_value(run, key) for run in runs] for key in task.test_keys)
            cells = (estimate([value for value in values if value is not None]) for values in scores)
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


def _clear_bests(task: Contest) -> dict[str, Contender]:
    """By score, the winner that lost no seed, and leads every other beyond noise."""
    best = {}
    for key in task.test_keys if task.scored else ():
        rivals = [each for each in task.winners if each.by_seed(key)]
        if len(rivals) > 1 and (higher := task.higher_is_better(key)) is not None:
            rivals.sort(key=lambda each: _mean(each, key) or 0.0, reverse=higher)
            gaps = {pair: gap(task, *pair, key) for pair in combinations(rivals, 2)}
            clear = beyond_noise(gaps, len(rivals) - 1)
            leads = {pair for pair in clear if favours_first(task, gaps[pair], key)}
            if not rivals[0].lost and all((rivals[0], other) in leads for other in rivals[1:]):
                best[key] = rivals[0]
    return best


def _score(contender: Contender, key: str, best: dict[str, Contender]) -> Cell:
    return estimate(list(contender.by_seed(key).values()), bold=best.get(key) is contender)


def _selected_on(task: Contest, contender: Contender) -> Cell:
    run = contender.chosen
    if run is None:
        return Cell("no trial finished")
    if contender.provisional and run.status == "unfinished":
        return Cell(f"{number(contender.value(run, task.criterion)).text} at step {run.steps}")
    return number(contender.final_value(run, task.criterion))


def _seeds(contender: Contender) -> Cell:
    finished, tried = len(contender.finished), len(contender.runs)
    return Cell(str(tried) if finished == tried else f"{finished} of {tried}", {"": finished, "tried": tried})


def _mean(contender: Contender, key: str) -> float | None:
    return statistics.fmean(values) if (values := contender.by_seed(key).values()) else None
