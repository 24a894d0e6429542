"""Serves MLflow's UI over one sweep, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from bisweep.methods import UsageError
from bisweep.orchestrator.record.databases import damage
from bisweep.orchestrator.record.manifest import MANIFEST, read_manifest
from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.tracking.store import DATABASE, QUIET_MLFLOW, Store, check_answers
from bisweep.tasks.display import bare

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
VIEW = "bisweep"


def serve(folder: Path | None, port: int | None) -> None:
    """Becomes the server, unless the sweep was tracked by one already."""
    os.environ.update(QUIET_MLFLOW, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    folder = (folder or _latest_sweep()).expanduser().resolve()
    if not (folder / MANIFEST).exists() and (inside := sorted(folder.glob(f"*/{MANIFEST}"))):  # a comparison
        if len(inside) > 1:
            raise UsageError(f"{folder} holds several sweeps; name one, such as {inside[0].parent}")
        folder = inside[0].parent
    store = Store(folder, read_manifest(folder))
    if store.uri.startswith(("http://", "https://")):
        print(f"This sweep is the experiment {store.manifest.experiment!r} on the server {store.shown}")
        return
    if not store.is_local:
        check_answers(store.uri)
    elif fault := damage(folder / DATABASE, "experiments"):
        raise UsageError(f"cannot read {folder / DATABASE}: {fault}. The sweep's own command rebuilds it.")
    port = _free_port(port)
    client, experiment = store.open()
    # Where the UI's own Share button keeps a view.
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{VIEW}", _view(store.manifest.outline))
    page = f"#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={VIEW}"
    print(f"Serving http://{HOST}:{port}/{page} (Ctrl-C stops it)", flush=True)
    server = [
        "server",
        "--backend-store-uri",
        store.uri,
        "--host",
        HOST,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    _become([sys.executable, "-m", "mlflow", *server, "--uvicorn-opts", "--log-level warning"])


def _become(command: list[str]) -> None:
    if sys.platform == "win32":  # its execv quotes no argument, and returns to the shell at once
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def _view(outline: Outline) -> str:
    """Runs grouped by method, and by role too, so that no average mixes winners with trials or controls."""
    keys = [{"mode": "tag", "groupByData": f"bisweep.{tag}"} for tag in ("group", "role")]
    score = next(iter(outline.display.scores), bare(outline.criterion))
    metrics = [f"metrics.`{name}`" for name in (outline.criterion, f"test_{score}")]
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
        path
        for pattern in (MANIFEST, f"sweeps/*/{MANIFEST}", f"sweeps/*/*/{MANIFEST}")
        for path in Path().glob(pattern)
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
