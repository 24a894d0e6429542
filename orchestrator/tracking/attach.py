"""Attaches a report's page to the winners' final runs in MLflow."""

from collections.abc import Collection
from pathlib import Path

from bisweep.environment import environment
from bisweep.orchestrator.record.databases import damage
from bisweep.orchestrator.record.manifest import read_manifest
from bisweep.orchestrator.tracking.store import (
    DATABASE,
    Store,
    chosen_uri,
    quiet_mlflow,
    runs_of,
    without_password,
)

ARTIFACT = "report/index.html"


def attach(folder: Path, keys: Collection[str], page: str) -> list[str]:
    """To the runs with these keys. Returns a warning if that fails: the report itself needs no MLflow."""
    if not keys:
        return []
    manifest, given = read_manifest(folder), chosen_uri(None)
    # The folder never holds the store's password, but the environment may.
    store = Store(
        folder, manifest, given if given and without_password(given) == manifest.tracking_uri else None
    )
    problem = f"the report is not attached in MLflow at {store.shown}"
    if store.is_local and (fault := damage(folder / DATABASE, "experiments")):
        return [f"{problem}: {fault}. The sweep's own command rebuilds it"]
    try:
        with quiet_mlflow(), environment({}, {"MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}):
            client, experiment = store.open()
            finals = runs_of(client, experiment, "tags.`bisweep.role` = 'final'")
            found = [run for run in finals if run.data.tags["bisweep.key"] in keys]
            for run in found:
                client.log_text(run.info.run_id, page, ARTIFACT)
    except Exception as error:  # each kind of store fails in its own way
        return [without_password(f"{problem}: {type(error).__name__}: {error}".splitlines()[0])]
    missing = len(keys) - len(found)
    return [f"{problem} to {missing} final runs that it does not have yet"] if missing > 0 else []
