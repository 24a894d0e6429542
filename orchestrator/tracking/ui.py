"""Serves MLflow's UI over one sweep, on loopback.

It is MLflow's Flask app, which has neither the job runner nor the assistant of `mlflow server`.
"""

import json
import logging
import re
import socket
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bisweep.errors import UsageError
from bisweep.log import note
from bisweep.orchestrator.store.databases import damage
from bisweep.orchestrator.tracking import database
from bisweep.orchestrator.tracking.store import Store
from bisweep.orchestrator.tracking.views import View

HOST, DEFAULT_PORT = "127.0.0.1", 5000
_ON_THIS_MACHINE = re.compile(r"(file://|models:|runs:)?/[^/\\]|[A-Za-z]:[/\\]")


def readable(store: Store) -> Store:
    """The folder's own store, or a migrated copy, so that the MLflow which made it can still open it."""
    if fault := damage(store.file, "experiments"):
        raise UsageError(f"cannot read {store.file}: {fault}. The sweep's own command rebuilds it.")
    if database.is_of_another_mlflow(store.uri):
        store = _migrated_copy(store)
    # The UI would fetch them, with this user's credentials.
    places = database.artifact_places(store.file)
    elsewhere = (place for place in places if not place.startswith(f"{store.artifacts}/"))
    if not all(map(_ON_THIS_MACHINE.match, elsewhere)):
        raise UsageError(f"{store.file} keeps artifacts on another machine; move it away to have it rebuilt")
    return store


def _migrated_copy(store: Store) -> Store:
    copy = replace(store, file_name="mlflow-ui.db")
    if not database.copy_migrated(store.file, copy.file):
        raise UsageError(
            f"{store.file} is from a newer MLflow. Upgrade yours, or repeat the sweep's command."
        )
    note(f"{store.file.name} is from an older MLflow, so this shows a copy, which the next `ui` replaces")
    return copy


def serve(
    store: Store, port: int | None, experiment: str, views: dict[str, View], announce: Callable[[str], None]
) -> None:
    """Serve the store until interrupted. The first of the views is the one that a browser opens."""
    from mlflow.server import app, handlers, security
    from werkzeug.serving import make_server

    handlers.initialize_backend_stores(store.uri, store.uri, store.artifacts)
    security.init_security_middleware(app)  # refuses other hosts' names, and other sites' requests
    script = Path(__file__).with_name("views.js").read_text(encoding="utf-8")
    given = json.dumps({"sweep": store.spec.id, "experiment": experiment, "views": views})
    call = "keepViews({})".format(given.replace("<", r"\u003c"))
    page = Path(app.static_folder or "", "index.html").read_text(encoding="utf-8")
    app.view_functions["serve"] = lambda: page.replace("</head>", f"<script>{script}{call}</script></head>")
    warnings.simplefilter("ignore")  # those of MLflow's own dependencies
    # These log each request, and refusals that the UI expects.
    for name in ("werkzeug", "mlflow.server.handlers"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    server = make_server(HOST, _free_port(port), app, threaded=True)
    announce(f"Serving http://{HOST}:{server.port}/#/experiments/{experiment}/runs (Ctrl-C stops it)")
    server.serve_forever()


def _free_port(asked: int | None) -> int:
    for port in (DEFAULT_PORT, 0) if asked is None else (asked,):
        try:
            with socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError) as error:
            problem = error
    raise UsageError(f"cannot listen on --port {asked}: {problem}")
