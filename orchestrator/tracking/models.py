"""Saves a final run's model in MLflow's format."""

import io
import json
import pickle
import shutil
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import mlflow.pytorch
import numpy as np
import torch
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec
from torch import Tensor, nn

from bisweep import __version__
from bisweep.tasks import Predictor

#: The name of a model's copy of `served_model.py`. Python imports a name once, so it has a version.
LOADER = "bisweep_served_model_1"


def save_model(pickled: bytes, folder: Path, warnings: list[str]) -> bool:
    """Save a model into an empty folder. Returns False, with a warning, if it cannot be saved."""
    try:
        _save_predictor(pickled, folder, warnings)
    except OSError:
        raise
    except Exception as error:
        warnings.append(f"a model could not be exported to MLflow: {_first_line(error)}")
        return False
    return True


def _save_predictor(pickled: bytes, folder: Path, warnings: list[str]) -> None:
    """Save it as an exported graph, which loads with torch alone; failing that, as a pickle."""
    predictor: Predictor = _OwnClasses(io.BytesIO(pickled)).load()
    module, example = predictor.module.eval(), predictor.example
    names = None if isinstance(example, Tensor) else list(example)
    tensors = [example] if isinstance(example, Tensor) else list(example.values())
    arrays = tuple(tensor.numpy() for tensor in tensors)
    with torch.no_grad():
        copies = [tensor.clone() for tensor in tensors]
        outputs = module(dict(zip(names, copies, strict=True)) if names else copies[0])
    signature = _signature(names, arrays, outputs)
    needs = [f"torch=={torch.__version__.partition('+')[0]}"]

    if predictor.exports:
        try:
            positional = _Positional(module, names) if names else module
            given = arrays if len(arrays) > 1 else arrays[0].copy()
            _save(positional, folder, "pt2", signature, needs, input_example=given)
            return _add_loader(folder, names)
        except OSError:
            raise
        except Exception as error:
            warnings.append(
                "torch cannot export the model, so it is saved as a pickle, which needs bisweep and the "
                f"task's libraries to load: {_first_line(error)}"
            )
            shutil.rmtree(folder, ignore_errors=True)
    # The worker's own bytes hold a plugin's classes. Pickled anew here, they would only be named.
    as_sent = _LoadsAs(getattr, _LoadsAs(pickle.loads, pickled), "module")
    _save(as_sent, folder, "pickle", signature, [*needs, f"bisweep=={__version__}"])
    return _add_loader(folder, names)


class _OwnClasses(pickle.Unpickler):
    """Loads a cloudpickle into classes of its own.

    In the process that wrote it, cloudpickle would replace the methods of the user's classes with copies.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_make_skeleton_class":
            return found
        return lambda kind, title, bases, options, _, extra: found(kind, title, bases, options, None, extra)


class _LoadsAs(nn.Module):
    """A module whose pickle loads as what this call returns."""

    def __init__(self, function: Callable, *arguments: Any) -> None:
        super().__init__()
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Positional(nn.Module):
    """Takes the inputs by position, since MLflow exports only a module whose inputs are tensors."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = module

        def forward(*inputs: Tensor) -> Tensor:
            return self.model(dict(zip(names, inputs, strict=True)))

        # torch.export matches the inputs' shapes to the parameters by place, and would take *inputs for one.
        places = [Parameter(f"input_{place}", Parameter.POSITIONAL_OR_KEYWORD) for place in range(len(names))]
        forward.__signature__ = Signature(places)  # type: ignore[attr-defined]
        self.forward = forward


def _save(
    module: nn.Module, folder: Path, form: Any, signature: ModelSignature, needs: list[str], **options: Any
) -> None:
    mlflow.pytorch.save_model(
        module, str(folder), serialization_format=form, signature=signature, pip_requirements=needs, **options
    )


def _signature(names: list[str] | None, arrays: tuple[np.ndarray, ...], outputs: Tensor) -> ModelSignature:
    """A signature for any number of rows. Rows of whole numbers, such as tokens, may have any length."""
    is_ragged = [array.ndim > 1 and array.dtype.kind != "f" for array in arrays]
    labels: list[Any] = [*names] if names else [None]
    inputs: list[Any] = [
        TensorSpec(array.dtype, (-1,) * array.ndim if ragged else (-1, *array.shape[1:]), name)
        for name, array, ragged in zip(labels, arrays, is_ragged, strict=True)
    ]
    found = (outputs.float() if outputs.dtype == torch.bfloat16 else outputs).numpy()
    shape = (-1,) * found.ndim if any(is_ragged) else (-1, *found.shape[1:])
    return ModelSignature(Schema(inputs), Schema([TensorSpec(found.dtype, shape)]))


def _add_loader(folder: Path, names: list[str] | None) -> None:
    (folder / "code").mkdir()
    shutil.copyfile(Path(__file__).with_name("served_model.py"), folder / "code" / f"{LOADER}.py")
    (folder / "data" / "inputs.json").write_text(json.dumps({"format": 1, "names": names}))
    model = Model.load(folder)
    environment = {"conda_env": "conda.yaml", "python_env": "python_env.yaml"}
    mlflow.pyfunc.add_to_model(model, LOADER, "data", "code", model_config={"device": None}, **environment)
    model.save(folder / "MLmodel")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
