"""The order of a report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bisweep.orchestrator.report import reproduce
from bisweep.orchestrator.report.budgets import races
from bisweep.orchestrator.report.data import Contest, Stems
from bisweep.orchestrator.report.exhibits import Chapter, Picture, Section
from bisweep.orchestrator.report.facts import facts
from bisweep.orchestrator.report.figures import canvas, curves, views
from bisweep.orchestrator.report.figures import rankings as ranking_figures
from bisweep.orchestrator.report.figures import search as search_figures
from bisweep.orchestrator.report.ranking import featured
from bisweep.orchestrator.report.tables import differences, rankings, scores, search
from bisweep.orchestrator.report.tables.table import ReportTable
from bisweep.orchestrator.search.importance import importances
from bisweep.tasks.display import COMMON_VIEWS, View


def chapters(tasks: Sequence[Contest], folder: Path) -> list[Chapter]:
    """`folder` is where the report will lie, which its commands must name."""
    with canvas.style():
        if len(tasks) == 1:
            return [_chapter(tasks[0], "", folder)]
        overall = Section("Ranking", [*ranking_figures.overall(tasks), rankings.overall(tasks)])
        stem = Stems("figures", "tables")
        return [
            Chapter("All tasks", [overall]),
            *(_chapter(task, f"{stem(task.name)}/", folder) for task in tasks),
        ]


def _chapter(task: Contest, prefix: str, folder: Path) -> Chapter:
    """With the sections that this task has something for."""
    by_budget = races(task)
    found = {
        each: importances(each.sweep.study(each.group)) for each in task.winners if len(each.searched) > 1
    }
    mattered = {each: shares for each, shares in found.items() if shares}
    crowded = (
        f"The figures name {len(featured(task))} of {len(task.winners)} winners. --methods chooses others."
    )
    note = crowded if len(featured(task)) < len(task.winners) else ""
    warnings = dict.fromkeys(warning for sweep in task.sweeps for warning in sweep.warnings())
    results = [
        scores.results(task),
        *scores.declared(task),
        *scores.earlier_winners(task),
        *search.stopped(task),
    ]
    sections = [
        Section("Results", [*ranking_figures.ranking(task), *rankings.ranking(task), *results], [*warnings]),
        Section("Differences", [*differences.differences(task)]),
        Section(
            "Curves", [*curves.overview(task), *_views(task, COMMON_VIEWS), *curves.logged(task)], note=note
        ),
        Section("With v frozen", [*differences.frozen_v(task), *curves.frozen_v(task)]),
        Section("Ablation", [*curves.ablations(task)]),
        Section("The task's own views", [*_views(task, task.display.views)]),
        Section(
            "With less to spend",
            [
                *ranking_figures.by_budget(task, by_budget),
                *search_figures.budget(task),
                *(search.ranking(task, race) for race in by_budget),
            ],
        ),
        Section("The search", [search.trials(task), *search.settings(task)]),
        Section(
            "Which settings mattered",
            [
                *search_figures.importance(task, mattered),
                *search_figures.sensitivity(task),
                *search.importance(mattered),
                *search.sensitivity(task),
            ],
        ),
        Section("Reproduce", [*reproduce.listings(task, folder / prefix)]),
    ]
    # A table's file may travel without the page and its banner.
    for exhibit in (exhibit for section in sections for exhibit in section.exhibits):
        if task.unfinished and isinstance(exhibit, ReportTable):
            exhibit.caption = f"From an unfinished sweep. {exhibit.caption}"
    return Chapter(task.name, [section for section in sections if section.exhibits], prefix, facts(task))


def _views(task: Contest, declared: Sequence[View]) -> Iterator[Picture]:
    return (picture for view in declared for picture in views.pictures(task, view))
