"""Serves MLflow's UI over one sweep, on loopback."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bisweep.errors import UsageError
from bisweep.log import note
from bisweep.orchestrator.model.spec import SweepSpec
from bisweep.orchestrator.store.databases import damage
from bisweep.orchestrator.store.folder import SPEC, read_spec, sweep_folders
from bisweep.orchestrator.store.secrets import is_database
from bisweep.orchestrator.tracking import database
from bisweep.orchestrator.tracking.store import QUIET_MLFLOW, Store, check_answers, named_uri
from bisweep.search_spaces.space import blaming
from bisweep.tasks.display import bare

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
VIEW = "bisweep"


def serve(
    folder: Path | None, port: int | None, tracking_uri: str | None, announce: Callable[[str], None]
) -> None:
    """Serve the sweep's runs until interrupted, unless a server has tracked them already."""
    os.environ.update(QUIET_MLFLOW, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    folder = (folder or _latest_sweep()).expanduser().resolve()
    folder, *others = sweep_folders(folder).values()
    if others:
        raise UsageError(f"{folder.parent} holds several sweeps; name one, such as {folder}")
    store = Store(folder, read_spec(folder), named_uri(tracking_uri))
    if not is_database(store.shown) and "://" in store.shown:
        announce(f"This sweep is the experiment {store.spec.experiment!r} on the server {store.shown}")
        return
    if not store.is_local:
        with blaming(f"this sweep's runs are at {store.shown}"):
            check_answers(store.uri)
    elif fault := damage(store.file, "experiments"):
        raise UsageError(f"cannot read {store.file}: {fault}. The sweep's own command rebuilds it.")
    elif database.is_of_another_mlflow(store.uri):
        store = _migrated_copy(store)
    port = _free_port(port)
    client, experiment = store.open()
    # Where the UI's own Share button keeps a view.
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{VIEW}", _view(store.spec))
    page = f"#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={VIEW}"
    announce(f"Serving http://{HOST}:{port}/{page} (Ctrl-C stops it)")
    os.environ["MLFLOW_BACKEND_STORE_URI"] = store.uri  # as an argument, every user could read its password
    server = ["server", "--host", HOST, "--port", str(port), "--workers", "1"]
    _become([sys.executable, "-m", "mlflow", *server, "--uvicorn-opts", "--log-level warning"])


def _migrated_copy(store: Store) -> Store:
    """A copy of the folder's store for this MLflow, so that the version which made it can still open it."""
    copy = store.file.with_name("mlflow-ui.db")
    if not database.copy_migrated(store.file, copy):
        raise UsageError(
            f"{store.file} is from a newer MLflow. Upgrade yours, or repeat the sweep's command."
        )
    note(f"{store.file.name} is from an older MLflow, so this shows a copy, which the next `ui` replaces")
    return replace(store, file_name=copy.name)


def _become(command: list[str]) -> None:
    if sys.platform == "win32":  # its execv quotes no argument, and returns to the shell at once
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def _view(spec: SweepSpec) -> str:
    """A view of the runs by method and role, so that no average mixes winners with trials or controls."""
    keys = [{"mode": "tag", "groupByData": f"bisweep.{tag}"} for tag in ("group", "role")]
    score = next(iter(spec.display.scores), bare(spec.criterion.name))
    metrics = [f"metrics.`{name}`" for name in (spec.criterion.name, f"test_{score}")]
    name, winner = "attributes.`Run Name`", "tags.`bisweep.winner`"
    columns = [*metrics, "tags.`bisweep.status`", winner, "attributes.`Models`"]
    return json.dumps(
        {
            "groupBy": {"aggregateFunction": "average", "groupByKeys": keys},
            "orderByKey": winner,
            "orderByAsc": False,
            "selectedColumns": columns,
            "columnOrder": [name, *columns],
            "columnWidths": {name: 440},
        }
    )


def _latest_sweep() -> Path:
    found = [
        path for pattern in (SPEC, f"sweeps/*/{SPEC}", f"sweeps/*/*/{SPEC}") for path in Path().glob(pattern)
    ]
    if not found:
        raise UsageError("there is no sweep here or under sweeps/; name its folder")
    return max(found, key=lambda path: path.stat().st_mtime).parent


def _free_port(asked: int | None) -> int:
    for port in (DEFAULT_PORT, 0) if asked is None else (asked,):
        try:
            with socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError) as error:
            problem = error
    raise UsageError(f"cannot listen on --port {asked}: {problem}")
