"""Attaches the report's page to the winners' final runs in MLflow."""

import os

from bisweep.orchestrator.execution.cluster import environment
from bisweep.orchestrator.report.data import Findings
from bisweep.orchestrator.tracking.store import DATABASE, QUIET_MLFLOW, Store, chosen_uri, without_password

ARTIFACT = "report/index.html"
_PATIENCE = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


def attach(findings: Findings, page: str) -> list[str]:
    """Returns a warning if that cannot be done: the report itself needs no MLflow."""
    keys = [run.key for entry in findings.winners for run in entry.finished]
    if not keys:
        return []
    folder, manifest = findings.results.folder, findings.results.manifest
    # The folder never holds the store's password, but the environment may.
    given = chosen_uri(None)
    store = Store(
        folder, manifest, given if given and without_password(given) == manifest.tracking_uri else None
    )
    problem = f"the report is not attached in MLflow at {store.shown}"
    if store.is_local and not (folder / DATABASE).exists():
        return [f"{problem}: the file is missing"]
    patience = {name: os.environ.get(name, seconds) for name, seconds in _PATIENCE.items()}
    try:
        with environment(QUIET_MLFLOW | patience):
            missing = len(keys) - _send(store, keys, page)
    except Exception as error:  # each kind of store fails in its own way
        return [without_password(f"{problem}: {type(error).__name__}: {error}".splitlines()[0])]
    return [f"{problem} to {missing} final runs that it does not have yet"] if missing else []


def _send(store: Store, keys: list[str], page: str) -> int:
    client, experiment = store.open()
    sent, token = set(), None
    while True:
        runs = client.search_runs([experiment], "tags.`bisweep.role` = 'final'", page_token=token)
        for run in runs:
            if (key := run.data.tags.get("bisweep.key")) in keys:
                client.log_text(run.info.run_id, page, ARTIFACT)
                sent.add(key)
        if not (token := runs.token):
            return len(sent)
