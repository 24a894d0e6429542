"""From sweep folders to a verdict and a report's files."""

from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path

from bisweep.errors import UsageError
from bisweep.log import logger
from bisweep.orchestrator.analysis.comparison import Comparison
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.verdict import Verdict, verdict
from bisweep.orchestrator.report.output import FOLDER, replace_report
from bisweep.orchestrator.report.page import page
from bisweep.orchestrator.report.sections import chapters
from bisweep.orchestrator.store.folder import SPEC, sweep_folders
from bisweep.orchestrator.tracking.attach import attach
from bisweep.orchestrator.tracking.store import Store, named_uri


def write(
    folder: str | Path | Sequence[str | Path],
    *,
    out: str | Path | None = None,
    methods: Sequence[str] | None = None,
    metric: str | None = None,
    tracking_uri: str | None = None,
) -> list[Path]:
    """Write a report, and return its files, `index.html` and `verdict.txt` first.

    A folder's own report, with nothing chosen, is also attached to its winners in MLflow.

    Args:
        folder: A folder of `sweep` or `compare`, or several.
        out: Where to write: by default `folder/report`, and for several folders `report` in the current one.
        methods: Those to keep; by default all.
        metric: The score to rank on; by default the criterion's counterpart on test.
        tracking_uri: The sweep's MLflow store, unless that is the folder's own or in `MLFLOW_TRACKING_URI`.
    """
    folders = [folder] if isinstance(folder, str | PathLike) else folder
    return write_report(folders, out, methods, metric, tracking_uri)[1]


def write_report(
    given: Sequence[str | Path],
    out: str | Path | None = None,
    methods: Sequence[str] | None = None,
    metric: str | None = None,
    tracking_uri: str | None = None,
) -> tuple[Verdict, list[Path]]:
    """Write a report, and return its verdict with its files."""
    folders = [Path(folder).expanduser().resolve() for folder in given]
    paths = [path for folder in folders for path in sweep_folders(folder).values()]
    begun = [Results(path) for path in paths if path in folders or (path / SPEC).exists()]
    if not (sweeps := [sweep for sweep in begun if sweep.runs]):
        raise UsageError(f"{folders[0]} holds no runs yet. Its own command starts them")
    waiting = [path for path in paths if all(path != sweep.folder for sweep in sweeps)]
    comparison = Comparison(sweeps, methods, metric)
    own = folders[0] / FOLDER if len(folders) == 1 else None
    target = Path(out or own or FOLDER).expanduser().resolve()

    warnings = [comparison.unfinished] if comparison.unfinished else []
    warnings += [f"{path.name} has no runs yet, and is not in this report." for path in waiting]
    name = sweeps[0].spec.name if paths == folders[:1] else ", ".join(folder.name for folder in folders)
    judged = verdict(comparison)
    contents = chapters(comparison, target, folders[0] if target == own else target)
    top = {"name": name, "banner": " ".join(warnings), "verdict": judged.text}
    render = partial(page, **top, comparison=comparison, chapters=contents)
    files = {"index.html": render(linked=True).encode(), "verdict.txt": f"{judged.text}\n".encode()}
    for chapter in contents:
        files |= chapter.files()

    warnings += replace_report(target, files)
    if target == own and methods is None and metric is None:
        alone = render(linked=False)
        for sweep in sweeps:
            # A stored result of the leaderboard has no provenance, and is in nobody's MLflow.
            winners = (
                winner for task in comparison.tasks for winner in task.winners if winner.sweep is sweep
            )
            keys = [run.key for winner in winners for run in winner.finished[:1] if run.provenance]
            warnings += attach(Store(sweep.folder, sweep.spec, named_uri(tracking_uri)), keys, alone)
    for warning in warnings:
        logger.warning(warning)
    return judged, [target / name for name in files]
