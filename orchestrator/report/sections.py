"""The order of a report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bisweep.orchestrator.analysis.budgets import ranks_by_budget
from bisweep.orchestrator.analysis.comparison import Comparison, TaskComparison
from bisweep.orchestrator.report import reproduce
from bisweep.orchestrator.report.facts import facts
from bisweep.orchestrator.report.figures import canvas, curves, views
from bisweep.orchestrator.report.figures import rankings as ranking_figures
from bisweep.orchestrator.report.figures import search as search_figures
from bisweep.orchestrator.report.items import Chapter, Picture, Section
from bisweep.orchestrator.report.stems import stems
from bisweep.orchestrator.report.tables import differences, rankings, scores, search
from bisweep.orchestrator.report.tables.table import ReportTable
from bisweep.orchestrator.search.importance import importances
from bisweep.tasks.display import COMMON_VIEWS, View


def chapters(comparison: Comparison, folder: Path) -> list[Chapter]:
    """`folder` is where the report will lie, which its commands must name."""
    with canvas.style():
        if len(tasks := comparison.tasks) == 1:
            return [_chapter(tasks[0], "", folder)]
        overall = Section("Ranking", [*ranking_figures.overall(comparison), rankings.overall(comparison)])
        stem = stems((task.name for task in tasks), taken=("figures", "tables"))
        return [
            Chapter("All tasks", [overall]),
            *(_chapter(task, f"{stem[task.name]}/", folder) for task in tasks),
        ]


def _chapter(task: TaskComparison, prefix: str, folder: Path) -> Chapter:
    """A task's chapter, with the sections that this task has something for."""
    by_budget = ranks_by_budget(task)
    found = {
        each: importances(each.sweep.study(each.group)) for each in task.winners if len(each.searched) > 1
    }
    mattered = {each: shares for each, shares in found.items() if shares}
    crowded = (
        f"The figures name {len(task.featured)} of {len(task.winners)} winners. --methods chooses others."
    )
    note = crowded if len(task.featured) < len(task.winners) else ""
    warnings = dict.fromkeys(warning for sweep in task.sweeps for warning in sweep.warnings())
    results = [
        scores.results(task),
        *scores.recommended(task),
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
    for item in (item for section in sections for item in section.items):
        if task.unfinished and isinstance(item, ReportTable):
            item.caption = f"From an unfinished sweep. {item.caption}"
    return Chapter(task.name, [section for section in sections if section.items], prefix, facts(task))


def _views(task: TaskComparison, declared: Sequence[View]) -> Iterator[Picture]:
    return (picture for view in declared for picture in views.pictures(task, view))
