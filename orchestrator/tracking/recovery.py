"""Mends a folder's databases before a sweep goes on in it.

MLflow follows the ledger, so a store that cannot be used is simply filled again. If the ledger itself is
damaged, MLflow's copy is the only one left, and is read back.
"""

import json
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from bisweep.errors import SweepStopped
from bisweep.log import note
from bisweep.orchestrator.model.run import Run, finite
from bisweep.orchestrator.store.databases import TRACKING_DATABASE, damage, set_aside
from bisweep.orchestrator.store.folder import RESULT
from bisweep.orchestrator.store.ledger import FILE, Ledger, TimedPoint
from bisweep.orchestrator.tracking import database
from bisweep.orchestrator.tracking.records import metric_name
from bisweep.orchestrator.tracking.store import Store
from bisweep.tasks.display import RETRAINED

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as TrackedRun

_COPIED_AGAIN = "Its runs are copied again from the ledger; notes and tags added in MLflow are lost."


def repair(store: Store) -> list[str]:
    """Set the folder's unusable databases aside, and return a warning for each that says what was lost."""
    folder, warnings = store.folder, []
    was_complete = (folder / RESULT).exists()
    tracking = damage(store.file, "experiments") if store.is_local else None
    record = damage(folder / FILE, "runs", filled=was_complete)
    if store.is_local and not tracking and database.is_of_another_mlflow(store.uri):
        if database.copy_migrated(store.file, store.file):
            note(f"{TRACKING_DATABASE} was made by an older MLflow, and is migrated to this one")
        else:
            aside = set_aside(store.file, "newer")
            warnings.append(f"{TRACKING_DATABASE} is from a newer MLflow{aside}. {_COPIED_AGAIN}")
    # A sweep that was killed in its first moments has neither file yet.
    if tracking and ((aside := set_aside(store.file)) or was_complete):
        fate = "" if record else f" {_COPIED_AGAIN}"
        warnings.append(f"{TRACKING_DATABASE} could not be read ({tracking}){aside}.{fate}")
    if record:
        aside = set_aside(folder / FILE)
        rebuilt, lost = (0, 0) if tracking else _rebuild_ledger(store)
        if aside or was_complete or rebuilt or lost:
            saved = f"{rebuilt} runs were rebuilt from MLflow, and any others are"
            fate = saved if rebuilt else "Its runs are lost, and are"
            warnings.append(f"{FILE} could not be read ({record}){aside}. {fate} made again.")
    return warnings


def _rebuild_ledger(store: Store) -> tuple[int, int]:
    """Read the runs back from MLflow, and return how many were rebuilt and how many were not."""
    try:
        client, experiment = store.open()
        tracked = store.runs(client, experiment)
        whole = [copy for copy in tracked if "bisweep.run" in copy.data.tags]
        whole.sort(key=lambda copy: int(copy.data.tags["bisweep.number"]))
        rebuilt = [_read_back(client, copy) for copy in whole]
        for copy in tracked:
            if "bisweep.run" not in copy.data.tags:  # it will be made again
                client.delete_run(copy.info.run_id)
    except Exception as error:  # each kind of store fails in its own way
        raise SweepStopped(
            f"cannot rebuild {FILE} from MLflow at {store.shown}: {store.explain(error)}"
        ) from None
    with closing(Ledger(store.folder)) as ledger:
        ledger.restore(rebuilt)
        for tags in (copy.data.tags for copy in whole if "bisweep.model" in copy.data.tags):
            ledger.note_logged_model(tags["bisweep.key"], tags["bisweep.model"])
    return len(rebuilt), len(tracked) - len(rebuilt)


def _read_back(client: "MlflowClient", copy: "TrackedRun") -> tuple[Run, list[TimedPoint]]:
    run, run_id = Run(**json.loads(copy.data.tags["bisweep.run"])), copy.info.run_id
    run.key = copy.data.tags["bisweep.key"]
    points: dict[int, TimedPoint] = {}
    for name in run.metrics:
        if RETRAINED not in name or not run.steps:  # a method's curve is of its own θ
            for metric in client.get_metric_history(run_id, metric_name(name)):
                _, _, figures = points.setdefault(metric.step, (metric.step, metric.timestamp, {}))
                figures[name] = finite(metric.value)
    if run.sees_test and any(file.path == "details.json" for file in client.list_artifacts(run_id)):
        with TemporaryDirectory() as folder:
            path = Path(client.download_artifacts(run_id, "details.json", folder))
            run.details = json.loads(path.read_bytes())
    return run, list(points.values())
