"""Attaches a report's page to the winners' final runs in MLflow."""

from collections.abc import Collection

from bisweep.environment import environment
from bisweep.orchestrator.store.databases import damage
from bisweep.orchestrator.tracking.store import Store, quiet_mlflow

ARTIFACT = "report/index.html"


def attach(store: Store, keys: Collection[str], page: str) -> list[str]:
    """Attach the page to the runs with these keys. A failure is only returned as a warning."""
    if not keys:
        return []
    problem = f"the report is not attached in MLflow at {store.shown}"
    if store.is_local and (fault := damage(store.file, "experiments")):
        return [f"{problem}: {fault}. The sweep's own command rebuilds it"]
    try:
        with quiet_mlflow(), environment({}, {"MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}):
            client, experiment = store.open()
            finals = store.runs(client, experiment, "tags.`bisweep.role` = 'final'")
            found = [run for run in finals if run.data.tags["bisweep.key"] in keys]
            for run in found:
                client.log_text(run.info.run_id, page, ARTIFACT)
    except Exception as error:  # each kind of store fails in its own way
        return [f"{problem}: {store.explain(error)}"]
    missing = len(keys) - len(found)
    return [f"{problem} to {missing} final runs that it does not have yet"] if missing > 0 else []
