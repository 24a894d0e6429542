"""The ledger and MLflow each hold what the other does, so a damaged one is rebuilt from the other."""

import json
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from bisweep.errors import SweepStopped
from bisweep.orchestrator.record import ledger as ledgers
from bisweep.orchestrator.record.databases import damage, set_aside
from bisweep.orchestrator.record.manifest import RESULT
from bisweep.orchestrator.record.trial import Run, finite
from bisweep.orchestrator.tracking.store import DATABASE, Store, metric_name, runs_of

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as TrackedRun


def repair(store: Store) -> list[str]:
    """Sets a folder's damaged databases aside. Returns a warning for each, which says what was lost."""
    folder, warnings = store.folder, []
    was_complete = (folder / RESULT).exists()
    tracking = damage(folder / DATABASE, "experiments") if store.is_local else None
    record = damage(folder / ledgers.FILE, "runs", filled=was_complete)
    # A sweep that was killed in its first moments has neither file yet.
    if tracking and ((aside := set_aside(folder / DATABASE)) or was_complete):
        fate = (
            "."
            if record
            else ". Its runs are copied again from the ledger; notes and tags added in MLflow are lost."
        )
        warnings.append(f"{DATABASE} could not be read ({tracking}){aside}{fate}")
    if record:
        aside = set_aside(folder / ledgers.FILE)
        rebuilt, lost = (0, 0) if tracking else _rebuild_ledger(store)
        if aside or was_complete or rebuilt or lost:
            fate = (
                f"{rebuilt} runs were rebuilt from MLflow, and any others are"
                if rebuilt
                else "Its runs are lost, and are"
            )
            warnings.append(f"{ledgers.FILE} could not be read ({record}){aside}. {fate} made again.")
    if tracking and not record and was_complete:
        _note_models(folder)
    return warnings


def _rebuild_ledger(store: Store) -> tuple[int, int]:
    """Returns how many runs were rebuilt, and how many were not."""
    try:
        client, experiment = store.open()
        tracked = list(runs_of(client, experiment))
        whole = [each for each in tracked if "bisweep.run" in each.data.tags]
        rebuilt = [
            _read_back(client, each)
            for each in sorted(whole, key=lambda each: int(each.data.tags["bisweep.number"]))
        ]
        for each in tracked:
            if (
                "bisweep.run" not in each.data.tags
            ):  # it will be made again; MLflow keeps this among its deleted runs
                client.delete_run(each.info.run_id)
    except Exception as error:  # each kind of store fails in its own way
        raise SweepStopped(f"cannot rebuild {ledgers.FILE} from MLflow at {store.shown}: {error}") from error
    with closing(ledgers.Ledger(store.folder)) as ledger:
        ledger.restore(rebuilt)
    return len(rebuilt), len(tracked) - len(rebuilt)


def _read_back(
    client: "MlflowClient", tracked: "TrackedRun"
) -> tuple[Run, list[tuple[int, int, dict[str, Any]]]]:
    run, run_id = Run(**json.loads(tracked.data.tags["bisweep.run"])), tracked.info.run_id
    run.key = tracked.data.tags["bisweep.key"]
    points: dict[int, tuple[int, int, dict[str, Any]]] = {}
    for name in run.metrics:
        for each in client.get_metric_history(run_id, metric_name(name)):
            points.setdefault(each.step, (each.step, each.timestamp, {}))[2][name] = finite(each.value)
    if run.role != "search" and any(file.path == "details.json" for file in client.list_artifacts(run_id)):
        with TemporaryDirectory() as folder:
            run.details = json.loads(
                Path(client.download_artifacts(run_id, "details.json", folder)).read_bytes()
            )
    return run, list(points.values())


def _note_models(folder: Path) -> None:
    """In format 1, only the result says which saved model belongs to which run."""
    with suppress(ValueError, KeyError, TypeError), closing(ledgers.Ledger(folder)) as ledger:
        winners = json.loads((folder / RESULT).read_text(encoding="utf-8"))["winners"]
        for run in ledger.runs():
            if run.role == "final" and run.winner and not ledger.logged_model(run.key):
                for seed in winners[run.group]["seeds"]:
                    if seed["seed"] == run.seed and seed["model"]:
                        ledger.note_logged_model(run.key, seed["model"])
