"""Sends MLflow the files of a winner's or a control's run: its details, its v and θ, and its model."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.store.learned import VARIABLES, discard_model, learned_path, own_model
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking.models import save_model
from bisweep.orchestrator.tracking.store import Store

#: The artifact with a winner's v and θ.
LEARNED = "learned.pt"


@dataclass(frozen=True)
class Outputs:
    store: Store
    client: MlflowClient
    experiment: str
    ledger: Ledger
    warnings: list[str]

    def send(self, run: Run, run_id: str, model: str | None) -> str | None:
        """Send the files, and return the model's URI. `model` is the one that MLflow already has."""
        folder = self.store.folder
        if run.details:
            self.client.log_dict(run_id, run.details, "details.json")
        if (variables := learned_path(folder, run.key, VARIABLES)).exists():
            with TemporaryDirectory() as temporary:
                self.client.log_artifact(run_id, shutil.copy(variables, Path(temporary) / LEARNED))
        pickled = own_model(folder, run.key)
        model = model or self._send_model(run, run_id, pickled)
        if model or pickled:
            self.ledger.note_logged_model(run.key, model or "")
            discard_model(folder, run.key)
        return model

    def _send_model(self, run: Run, run_id: str, pickled: bytes | None) -> str | None:
        if pickled:
            with TemporaryDirectory() as temporary:
                is_saved = save_model(pickled, Path(temporary), self.warnings)
                return self._log_model(run, run_id, Path(temporary)) if is_saved else None
        # If MLflow's database was lost, the files of the model that it had may still be there.
        if earlier := self.ledger.logged_model(run.key):
            if ((folder := self.store.model_folder(earlier)) / "MLmodel").exists():
                return self._log_model(run, run_id, folder)
            self.warnings.append(f"the model of {run.group} on seed {run.seed} is lost: {folder} is gone")
        return None

    def _log_model(self, run: Run, run_id: str, folder: Path) -> str:
        """Log and register a saved model, and return its URI. A call that was cut short may be repeated."""
        client = self.client
        begun = client.search_logged_models([self.experiment], f"source_run_id = '{run_id}'")
        name = re.sub(r"""[/:.%"']""", "_", f"{run.group} seed {run.seed}")  # MLflow refuses these
        model = begun[0] if begun else client.create_logged_model(self.experiment, name, run_id)
        self.store.check_location(model.artifact_location)
        client.log_model_artifacts(model.model_id, str(folder))
        if model.status != LoggedModelStatus.READY:
            client.finalize_logged_model(model.model_id, "READY")
            client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
        version = (client.search_model_versions(f"run_id = '{run_id}'") or [self._register(run, model)])[0]
        # The UI calls a model registered by this tag, which only `mlflow.register_model` sets.
        registered = json.dumps([{"name": version.name, "version": version.version}])
        client.set_logged_model_tags(model.model_id, {"mlflow.modelVersions": registered})
        client.set_tag(run_id, "bisweep.model", model.model_uri)
        return str(model.model_uri)

    def _register(self, run: Run, model: LoggedModel) -> ModelVersion:
        """Add a version to the winner's registered model, which has one for each seed."""
        spec = self.store.spec
        if spec.protocol > 1:  # what differs comes first, since the UI cuts long names short
            label = f"{run.group} {spec.id[:8]} {spec.name[:100]}"
        else:  # an older sweep keeps to its names
            label = f"{spec.experiment} {run.group}"
        name = re.sub(r"[^\w.=-]+", "-", label).strip("-")[-250:]  # it must be usable in a models:/ URI
        try:
            self.client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        # Not by its models:/ URI, which MLflow would look up in the process's default store.
        return self.client.create_model_version(
            name, model.artifact_location, model.source_run_id, model_id=model.model_id
        )
