"""The order of a report."""

from collections.abc import Sequence
from pathlib import Path

from bisweep.orchestrator.analysis.budgets import ranks_by_budget
from bisweep.orchestrator.analysis.comparison import Comparison, TaskComparison
from bisweep.orchestrator.report.captions import caption
from bisweep.orchestrator.report.figures import canvas, curves, views
from bisweep.orchestrator.report.figures import rankings as ranking_figures
from bisweep.orchestrator.report.figures import search as search_figures
from bisweep.orchestrator.report.items import Chapter, ReportItem, Section
from bisweep.orchestrator.report.reproduce import listings
from bisweep.orchestrator.report.stems import stems
from bisweep.orchestrator.report.tables import differences, rankings, scores, search
from bisweep.orchestrator.report.tables.table import ReportTable
from bisweep.orchestrator.search.importance import importances
from bisweep.tasks.display import COMMON_VIEWS, View


def chapters(comparison: Comparison, folder: Path, home: Path) -> list[Chapter]:
    """Draw everything. The report will lie in `folder`, and its commands are to be run in `home`."""
    with canvas.style():
        if len(tasks := comparison.tasks) == 1:
            return [_chapter(tasks[0], "", folder, home)]
        overall = [
            Section("Results", [rankings.side_by_side(comparison), *ranking_figures.by_setting(comparison)]),
            Section("Ranking", [*ranking_figures.overall(comparison), rankings.overall(comparison)]),
            Section("Performance profiles", [*ranking_figures.profiles(comparison)]),
        ]
        stem = stems((task.name for task in tasks), taken=("figures", "tables"))
        return [
            Chapter("All tasks", _tidied(overall, comparison.unfinished)),
            *(_chapter(task, f"{stem[task.name]}/", folder, home) for task in tasks),
        ]


def _chapter(task: TaskComparison, prefix: str, folder: Path, home: Path) -> Chapter:
    def declared(listed: Sequence[View]) -> list[ReportItem]:
        return [figure for view in listed for figure in views.figures(task, view)]

    by_budget = ranks_by_budget(task)
    tuned = (winner for winner in task.winners if len(winner.searched) > 1)
    mattered = {
        winner: shares for winner in tuned if (shares := importances(winner.sweep.study(winner.group)))
    }
    warnings = dict.fromkeys(warning for sweep in task.sweeps for warning in sweep.warnings())
    where = "the folder of this page" if home == folder else "the folder that holds report/"
    ranked: list[ReportItem] = [*ranking_figures.ranking(task), *rankings.ranking(task)]
    results = [*scores.results(task), *scores.declared(task)]
    doubts = [*scores.earlier_winners(task), *search.stopped(task)]
    followed = [*curves.overview(task), *declared(COMMON_VIEWS), *curves.logged(task)]
    cheaper: list[ReportItem] = [*search_figures.tuning_budget(task), *search_figures.ranks(task, by_budget)]
    effects = [*search_figures.importance(task, mattered), *search_figures.sensitivity(task)]
    effect_tables = [*search.importance(mattered), *search.sensitivity(task)]
    sections = [
        Section("Results", [*ranked, *results, *doubts], warnings=[*warnings]),
        Section("Curves", followed, caption("about_curves", task)),
        Section("Time and memory", [*scores.time_and_memory(task)]),
        Section("Differences", [*differences.differences(task)]),
        Section("With v frozen", [*differences.frozen_v(task), *curves.frozen_v(task)]),
        Section("Ablation", [*curves.ablations(task)]),
        Section("The task's own views", declared(task.display.views)),
        Section("The search", [*search.settings(task), *scores.recommended(task), search.trials(task)]),
        Section("With less to spend", [*cheaper, *(search.ranks(task, ranks) for ranks in by_budget)]),
        Section("Which settings mattered", [*effects, *effect_tables]),
        Section("Reproduce", [*listings(task, folder / prefix, home)], f"Run these in {where}."),
    ]
    return Chapter(task.name, _tidied(sections, task.unfinished), prefix, task)


def _tidied(sections: Sequence[Section], unfinished: str) -> list[Section]:
    """Drop the empty sections, and mark an unfinished sweep's tables, whose files may travel alone."""
    for item in (item for section in sections for item in section.items):
        if unfinished and isinstance(item, ReportTable):
            item.caption = f"From an unfinished sweep. {item.caption}"
    return [section for section in sections if section.items]
