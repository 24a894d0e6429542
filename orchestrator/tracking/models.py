"""Logs a final run's model to MLflow, in a form that loads without bisweep."""

import pickle
import re
from pathlib import Path

import mlflow.pytorch
import torch
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus
from mlflow.exceptions import MlflowException


def save_model(pickled: bytes, folder: Path, warnings: list[str]) -> bool:
    """False, with a warning, for a network that torch cannot export."""
    try:
        predictor = pickle.loads(pickled)
        mlflow.pytorch.save_model(
            predictor.module.eval(),
            str(folder),
            input_example=predictor.example.numpy(),
            pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}"],
        )
    except OSError:
        raise
    except Exception as error:
        warnings.append(f"a model could not be exported to MLflow: {str(error).strip().splitlines()[0]}")
        return False
    return True


def log_model(client: MlflowClient, experiment: str, run_id: str, folder: Path, registered_as: str) -> str:
    """Returns the model's URI. Each call may be a repeat of one that was cut short."""
    begun = client.search_logged_models([experiment], f"source_run_id = '{run_id}'")
    model = begun[0] if begun else client.create_logged_model(experiment, "model", run_id)
    client.log_model_artifacts(model.model_id, str(folder))
    if model.status != LoggedModelStatus.READY:
        client.finalize_logged_model(model.model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
    if not client.search_model_versions(f"run_id = '{run_id}'"):
        _register(client, registered_as, model, run_id)
    return str(model.model_uri)


def _register(client: MlflowClient, label: str, model: LoggedModel, run_id: str) -> None:
    """A winner is one registered model, with a version for each seed."""
    name = re.sub(r"[^\w.=-]+", "-", label).strip("-")[-250:]  # it must be usable in a models:/ URI
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # Not by its models:/ URI, which MLflow would look up in the process's default store.
    client.create_model_version(name, model.artifact_location, run_id, model_id=model.model_id)
