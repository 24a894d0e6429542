"""The order of a report."""

from bisweep.orchestrator.report import reproduce
from bisweep.orchestrator.report.data import Findings
from bisweep.orchestrator.report.exhibits import Section, Table
from bisweep.orchestrator.report.figures import canvas, curves
from bisweep.orchestrator.report.figures import search as search_figures
from bisweep.orchestrator.report.figures import views as task_views
from bisweep.orchestrator.report.tables import scores as score_tables
from bisweep.orchestrator.report.tables import search as search_tables


def sections(findings: Findings) -> list[Section]:
    """Those that this sweep has something for."""
    with canvas.style():
        views = (
            task_views.coreset_paths,
            task_views.distances,
            task_views.accuracy_matrices,
            task_views.lowest_weighted,
        )
        found = [
            Section(
                "Results",
                [
                    score_tables.results(findings),
                    *score_tables.table_2(findings),
                    *search_tables.stopped(findings),
                ],
                findings.results.warnings(),
            ),
            Section("Differences", [*score_tables.differences(findings)]),
            Section("Curves", [*curves.comparison(findings)]),
            Section("With v frozen", [*score_tables.frozen_v(findings), *curves.frozen_v(findings)]),
            Section("Ablation", [*curves.ablations(findings)]),
            Section("The task's own views", [picture for view in views for picture in view(findings)]),
            Section("The search", [search_tables.trials(findings), *search_tables.settings(findings)]),
            Section("Tuning budget", [*search_figures.budget(findings), *search_tables.ranking(findings)]),
            Section(
                "Sensitivity", [*search_figures.sensitivity(findings), *search_tables.sensitivity(findings)]
            ),
            Section("Reproduce", [*reproduce.listings(findings)]),
        ]
    # A table's file may travel without the page and its banner.
    for exhibit in (exhibit for section in found for exhibit in section.exhibits):
        if findings.unfinished and isinstance(exhibit, Table):
            exhibit.caption = f"From an unfinished sweep. {exhibit.caption}"
    return [section for section in found if section.exhibits]
