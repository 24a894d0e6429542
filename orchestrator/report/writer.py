"""From sweep folders to a report's files."""

import json
import sys
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from bisweep.errors import UsageError
from bisweep.orchestrator.record.manifest import COMPARISON, FORMAT, MANIFEST
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.report.data import contests
from bisweep.orchestrator.report.output import FOLDER, replace_report
from bisweep.orchestrator.report.page import page
from bisweep.orchestrator.report.sections import chapters
from bisweep.orchestrator.report.verdict import verdict
from bisweep.orchestrator.tracking.attach import attach


def write(
    folder: str | Path | Sequence[str | Path],
    *,
    out: str | Path | None = None,
    methods: Sequence[str] | None = None,
    metric: str | None = None,
) -> list[Path]:
    """Write a report, and return its files, `index.html` and `verdict.txt` first.

    A folder's own report, with nothing chosen, is also attached to its winners in MLflow.

    Args:
        folder: A folder of `sweep` or `compare`, or several.
        out: Where to write: by default `folder/report`, and for several folders `report` in the current one.
        methods: Those to keep; by default all.
        metric: The score to rank on; by default the criterion's counterpart on test.
    """
    folders = [
        Path(each).expanduser().resolve()
        for each in ([folder] if isinstance(folder, str | PathLike) else folder)
    ]
    paths = [path for each in folders for path in _sweep_folders(each)]
    begun = [Results(path) for path in paths if path in folders or (path / MANIFEST).exists()]
    if not (sweeps := [sweep for sweep in begun if sweep.runs]):
        raise UsageError(f"{folders[0]} holds no runs yet. Its own command starts them")
    waiting = [path for path in paths if all(path != sweep.folder for sweep in sweeps)]
    tasks = contests(sweeps, methods, metric)
    own = folders[0] / FOLDER if len(folders) == 1 else None
    target = Path(out or own or FOLDER).expanduser().resolve()

    warnings = [f"{task.name}: " * (len(tasks) > 1) + task.unfinished for task in tasks if task.unfinished]
    warnings += [f"{path.name} has no runs yet, and is not in this report." for path in waiting]
    name = sweeps[0].manifest.name if paths == folders[:1] else ", ".join(each.name for each in folders)
    parts = (name, " ".join(warnings), verdict(tasks), chapters(tasks, target))
    files = {"index.html": page(*parts, linked=True).encode(), "verdict.txt": f"{parts[2].text}\n".encode()}
    for chapter in parts[3]:
        files |= chapter.files()

    warnings += replace_report(target, files)
    if target == own and methods is None and metric is None:
        alone = page(*parts, linked=False)
        for sweep in sweeps:
            finals = (run for group in sweep.outline.groups for run in sweep.finals(group))
            # A stored result of the leaderboard has no provenance, and is in nobody's MLflow.
            warnings += attach(
                sweep.folder,
                [run.key for run in finals if run.status == "finished" and run.provenance],
                alone,
            )
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return [target / name for name in files]


def _sweep_folders(folder: Path) -> list[Path]:
    """The folder itself; or, if `compare` or `leaderboard` made it, one for each task."""
    path = folder / COMPARISON
    if not path.is_file():
        return [folder]
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if document["format"] > FORMAT:
            raise ValueError("it is from a newer bisweep")
        return [(folder / name).resolve() for name in document["tasks"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read {path}: {error!r}") from None
