"""Where a sweep's MLflow runs are. A server is contacted only if this user has named it."""

import logging
import os
import re
import sqlite3
from contextlib import AbstractContextManager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from bisweep.environment import environment
from bisweep.errors import UsageError
from bisweep.orchestrator.model.spec import SweepSpec
from bisweep.orchestrator.store.databases import TRACKING_DATABASE
from bisweep.orchestrator.store.secrets import is_database, public_uri, redacted
from bisweep.orchestrator.tracking import database

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as TrackedRun

ARTIFACTS = "artifacts"
QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # A request that MLflow repeats by itself can create a run twice. The tracker retries, having looked.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",  # selection reads what was just written
}


def quiet_mlflow() -> AbstractContextManager[None]:
    return environment(QUIET_MLFLOW)


def named_uri(given: str | None) -> str | None:
    """The store that this user names, by an option or in the environment."""
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or None
    if uri and uri.startswith("sqlite:///") and "?" not in uri:
        return f"sqlite:///{Path(uri.removeprefix('sqlite:///')).resolve()}"
    return uri


def check_sqlite() -> None:
    """Refuse a SQLite that MLflow would refuse only once the sweep is under way."""
    if sqlite3.sqlite_version_info < (3, 31):
        raise UsageError(
            f"MLflow needs SQLite 3.31 or newer, and this Python has {sqlite3.sqlite_version}, as on RHEL 8. "
            "Use a Python that brings its own, such as conda's or uv's, or give --tracking-uri a server."
        )


def check_answers(uri: str) -> None:
    """Refuse a store that cannot be used, or that using would migrate."""
    from mlflow import MlflowClient, __version__

    try:
        if is_database(uri) and database.is_of_another_mlflow(uri):
            raise UsageError(
                f"it is from another version of MLflow than {__version__}, and migrating it would lock older "
                "clients out. Install the version that made it, or have its owner run `mlflow db upgrade`."
            )
        MlflowClient(uri).search_experiments(max_results=1)
    except Exception as error:
        raise UsageError(redacted(f"cannot use the MLflow store at {uri}: {error}", uri)) from None


def is_outage(error: Exception) -> bool:
    """Whether waiting may mend it. A server's refusal, or a fault of bisweep's, stays as it is."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import OperationalError

    if isinstance(error, MlflowException):  # one that failed to connect has the status 500
        refusals = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        return error.get_http_status_code() not in refusals
    return isinstance(error, OSError | OperationalError)


@dataclass(frozen=True)
class Store:
    folder: Path
    spec: SweepSpec
    #: What `named_uri` gives, with its password if it has one.
    named: str | None = None
    file_name: str = TRACKING_DATABASE

    @property
    def is_local(self) -> bool:
        return self.spec.tracking_uri is None

    @property
    def is_named(self) -> bool:
        """Whether this user has named the store. A folder may be anyone's, so its word is not enough."""
        return bool(self.named) and public_uri(self.named or "") == self.spec.tracking_uri

    @property
    def file(self) -> Path:
        return self.folder / self.file_name

    @property
    def artifacts(self) -> str:
        """Where a database in or beside the folder has MLflow keep its files."""
        return (self.folder / ARTIFACTS).as_uri()

    @property
    def uri(self) -> str:
        """What a client connects to."""
        if self.is_local:
            return database.sqlite_uri(self.file)
        if not (self.named and self.is_named):
            raise UsageError(
                "only a store that you name is contacted, with --tracking-uri or MLFLOW_TRACKING_URI"
            )
        return self.named

    @property
    def shown(self) -> str:
        return self.spec.tracking_uri or self.uri

    def explain(self, error: Exception) -> str:
        """The first line of an error, with no secret in it."""
        text = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        return (redacted(text, self.named) if self.named else text).splitlines()[0]

    def model_folder(self, uri: str) -> Path:
        """Where a database in or beside the folder has MLflow keep a logged model's files."""
        return self.folder / ARTIFACTS / "models" / Path(uri).name / "artifacts"

    def open(self) -> tuple["MlflowClient", str]:
        """A client, and the id of the sweep's experiment, which is created if need be."""
        from mlflow import MlflowClient

        logging.getLogger("alembic").setLevel(logging.ERROR)
        # It would print a traceback for each error, such as a full disk, that it also raises.
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
        uri = self.uri
        if self.is_local and not self.file.exists():
            database.create(self.file)
        elif is_database(uri) and database.is_of_another_mlflow(uri):
            raise UsageError("it is from another version of MLflow, and opening it would migrate it")
        with environment(database.NO_POOL if self.is_local else {}):
            client = MlflowClient(uri, registry_uri=uri)
            if self.is_local:
                client.search_registered_models(max_results=1)  # the registry connects at its first use
        # Any other store has a place for artifacts. With a bare database, MLflow would use ./mlruns.
        is_bare = is_database(uri) or uri.startswith("file:") or not re.match(r"\w+://|databricks|arn:", uri)
        artifacts = self.artifacts if is_bare else None
        experiment = client.get_experiment_by_name(self.spec.experiment)
        if experiment is None:
            tags = {"bisweep.sweep": self.spec.id, "mlflow.experimentKind": "custom_model_development"}
            return client, client.create_experiment(self.spec.experiment, artifacts, tags)
        if experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        if self.is_local and artifacts and experiment.artifact_location != artifacts:  # the folder has moved
            database.relocate(self.file, experiment.artifact_location, artifacts)
        return client, experiment.experiment_id

    def runs(self, client: "MlflowClient", experiment: str, wanted: str = "") -> list["TrackedRun"]:
        """The experiment's runs that are bisweep's. MLflow gives them a page at a time."""
        found, token = list["TrackedRun"](), None
        while True:
            page = client.search_runs([experiment], wanted, order_by=["start_time"], page_token=token)
            found += (run for run in page if "bisweep.key" in run.data.tags)
            if not (token := page.token):
                break
        for run in found:
            self.check_location(run.info.artifact_uri)
        return found

    def check_location(self, artifacts: str) -> None:
        """Refuse a place for artifacts, named by the folder's own store, that is not within the folder."""
        inside = re.escape(self.artifacts) + r"(/[\w-]+)+"
        if self.is_local and not re.fullmatch(inside, artifacts):
            raise UsageError(
                f"{TRACKING_DATABASE} sends artifacts out of the folder; move it away to have it rebuilt"
            )

    def check_writable(self) -> None:
        """Refuse someone else's store that answers questions, and yet would refuse every run."""
        if self.is_local:
            return
        try:
            client, experiment = self.open()
            client.set_experiment_tag(experiment, "bisweep.sweep", self.spec.id)
        except Exception as error:
            raise UsageError(
                f"cannot write the experiment {self.spec.experiment!r} to {self.shown}: "
                f"{self.explain(error)}\nCheck the account's rights, and that the store allows this --name "
                "(Databricks wants a path, such as /Users/you/sweep)."
            ) from None
