"""Where a sweep's MLflow runs are."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from urllib.parse import quote

from bisweep.environment import environment
from bisweep.errors import UsageError
from bisweep.files import replacing
from bisweep.orchestrator.record.manifest import Manifest
from bisweep.tasks import DataError
from bisweep.tasks.cache import cached

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as TrackedRun

DATABASE = "mlflow.db"
ARTIFACTS = "artifacts"
QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # A request that MLflow repeats by itself can create a run twice. The tracker retries, having looked.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
#: MLflow keeps its connections for good. They would lead to a file that has since been replaced, and Windows
#: neither renames nor removes a file that is open.
_NO_POOL = {"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}
_ARTIFACT_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


def quiet_mlflow() -> AbstractContextManager[None]:
    return environment(QUIET_MLFLOW)


def runs_of(client: "MlflowClient", experiment: str, wanted: str = "") -> Iterator["TrackedRun"]:
    """The experiment's runs that are bisweep's, oldest first. MLflow gives them a page at a time."""
    token = None
    while True:
        page = client.search_runs([experiment], wanted, order_by=["start_time"], page_token=token)
        yield from (run for run in page if "bisweep.key" in run.data.tags)
        if not (token := page.token):
            return


def metric_name(name: str) -> str:
    """MLflow refuses a whole batch over one name such as `acc@1`."""
    return re.sub(r"[^\w -]", "_", name)[:250]


def chosen_uri(given: str | None) -> str | None:
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or None
    if uri and uri.startswith("sqlite:///") and "?" not in uri:
        return f"sqlite:///{Path(uri.removeprefix('sqlite:///')).resolve()}"
    return uri


def without_password(text: str) -> str:
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1@", text)


def check_sqlite() -> None:
    """For a folder's own store, which MLflow would refuse only once the sweep is under way."""
    if sqlite3.sqlite_version_info < (3, 31):
        raise UsageError(
            f"MLflow needs SQLite 3.31 or newer, and this Python has {sqlite3.sqlite_version}, as on RHEL 8. "
            "Use a Python that brings its own, such as conda's or uv's, or give --tracking-uri a server."
        )


def check_answers(uri: str) -> None:
    from mlflow import MlflowClient

    try:
        MlflowClient(uri).search_experiments(max_results=1)
    except Exception as error:
        raise UsageError(without_password(f"cannot use the MLflow store at {uri}: {error}")) from None


def is_outage(error: Exception) -> bool:
    """Whether waiting may mend it. A server's refusal, or a fault of bisweep's, stays as it is."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import OperationalError

    if isinstance(error, MlflowException):  # one that failed to connect has the status 500
        return error.get_http_status_code() not in (
            HTTPStatus.BAD_REQUEST,
            HTTPStatus.UNAUTHORIZED,
            HTTPStatus.FORBIDDEN,
        )
    return isinstance(error, OSError | OperationalError)


def _empty_database() -> bytes:
    """Made apart, since MLflow cannot open a database whose creation was cut short."""
    from mlflow import MlflowClient

    with environment(_NO_POOL), TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        MlflowClient(f"sqlite:///{quote(folder)}/{DATABASE}").search_experiments(max_results=1)
        return (Path(folder) / DATABASE).read_bytes()


@dataclass(frozen=True)
class Store:
    folder: Path
    manifest: Manifest
    #: With its password, if it has one; by default, the manifest's.
    given_uri: str | None = None

    @property
    def is_local(self) -> bool:
        return self.manifest.tracking_uri is None

    @property
    def uri(self) -> str:
        return (
            self.given_uri or self.manifest.tracking_uri or f"sqlite:///{quote(str(self.folder / DATABASE))}"
        )

    @property
    def shown(self) -> str:
        return without_password(self.uri)

    def model_folder(self, uri: str) -> Path:
        """Where a database in or beside the folder has MLflow keep a logged model's files."""
        return self.folder / ARTIFACTS / "models" / uri.rpartition("/")[2] / "artifacts"

    def open(self) -> tuple["MlflowClient", str]:
        """A client, and the id of the sweep's experiment, which is created if need be."""
        from mlflow import MlflowClient

        logging.getLogger("alembic").setLevel(logging.ERROR)
        # It would print a traceback for each error, such as a full disk, that it also raises.
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
        if self.is_local and not (self.folder / DATABASE).exists():
            self._create_database()
        with environment(_NO_POOL if self.is_local else {}):
            client = MlflowClient(self.uri, registry_uri=self.uri)
            if self.is_local:
                client.search_registered_models(max_results=1)  # the registry connects at its first use
        # A server has an artifact store of its own. With a bare database, MLflow would use ./mlruns.
        served = self.uri.startswith(("http://", "https://", "databricks"))
        artifacts = None if served else (self.folder / ARTIFACTS).as_uri()
        experiment = client.get_experiment_by_name(self.manifest.experiment)
        if experiment is None:
            tags = {"bisweep.sweep": self.manifest.id, "mlflow.experimentKind": "custom_model_development"}
            return client, client.create_experiment(self.manifest.experiment, artifacts, tags)
        if experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        if self.is_local and artifacts and experiment.artifact_location != artifacts:
            self._relocate(experiment.artifact_location, artifacts)
        return client, experiment.experiment_id

    def check_writable(self) -> None:
        """Someone else's store may answer questions, and yet refuse every run."""
        if self.is_local:
            return
        try:
            client, experiment = self.open()
            client.set_experiment_tag(experiment, "bisweep.sweep", self.manifest.id)
        except Exception as error:
            problem = f"cannot write the experiment {self.manifest.experiment!r} to {self.shown}: {error}"
            raise UsageError(
                f"{without_password(problem)}\nCheck the account's rights, and that the store allows "
                "this --name (Databricks wants a path, such as /Users/you/sweep)."
            ) from None

    def _create_database(self) -> None:
        """MLflow's migrations take seconds, so their result is kept with the data."""
        from mlflow import __version__

        try:
            empty = cached(f"empty-mlflow-{__version__}", _empty_database)
        except DataError:  # a sweep needs no right to write there
            empty = _empty_database()
        with replacing(self.folder / DATABASE) as partial:
            partial.write_bytes(empty)

    def _relocate(self, old: str, new: str) -> None:
        """The folder has moved. MLflow stores absolute paths, and has no call to change them."""
        with closing(sqlite3.connect(self.folder / DATABASE, timeout=60)) as database, database:
            for table, column in _ARTIFACT_COLUMNS:
                database.execute(
                    f"UPDATE {table} SET {column} = ?2 || substr({column}, length(?1) + 1) "
                    f"WHERE instr({column}, ?1) = 1",
                    (old, new),
                )
