"""`bisweep report`: a sweep's page, figures, tables and winning settings."""

import sys
from pathlib import Path

from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.report.data import Findings
from bisweep.orchestrator.report.output import FOLDER, replace_report
from bisweep.orchestrator.report.page import page
from bisweep.orchestrator.report.sections import sections
from bisweep.orchestrator.tracking.attach import attach

__all__ = ["write"]


def write(folder: str | Path) -> list[Path]:
    """Write `folder/report/`, and attach its page in MLflow. Returns the files, `index.html` first."""
    findings = Findings(Results(folder))
    parts = sections(findings)
    files = {"index.html": page(findings, parts, linked=True).encode()}
    for exhibit in (exhibit for part in parts for exhibit in part.exhibits):
        files |= exhibit.files()

    report = findings.results.folder / FOLDER
    warnings = [findings.unfinished] if findings.unfinished else []
    warnings += replace_report(report, files)
    warnings += attach(
        findings.results.folder,
        [run.key for entry in findings.winners for run in entry.finished],
        page(findings, parts, linked=False),
    )
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return [report / name for name in files]
