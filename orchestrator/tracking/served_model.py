"""Loads a saved model for `mlflow.pyfunc`. Each model holds a copy of this file, which imports no bisweep.

MLflow's own loader takes no dictionary of inputs, and picks a GPU to which it cannot move an exported graph.
"""

import json
import os
from pathlib import Path
from typing import Any

import mlflow.pytorch
import numpy as np
import torch
from torch.export.passes import move_to_device_pass


class Served:
    def __init__(self, module: torch.nn.Module, names: list[str] | None, is_graph: bool, device: str) -> None:
        self._module, self._names, self._is_graph, self._device = module, names, is_graph, device

    def get_raw_model(self) -> torch.nn.Module:
        return self._module

    @torch.no_grad()
    def predict(self, data: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        given = [data[name] for name in self._names] if isinstance(data, dict) and self._names else [data]
        tensors = [torch.tensor(np.asarray(array), device=self._device) for array in given]
        if self._names and not self._is_graph:
            outputs = self._module(dict(zip(self._names, tensors, strict=True)))
        else:
            outputs = self._module(*tensors)
        return (outputs.float() if outputs.dtype == torch.bfloat16 else outputs).cpu().numpy()


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Served:
    device = (model_config or {}).get("device") or os.environ.get("MLFLOW_DEFAULT_PREDICTION_DEVICE") or "cpu"
    graph, names = Path(path, "model.pt2"), json.loads(Path(path, "inputs.json").read_text())["names"]
    module = mlflow.pytorch.load_model(str(Path(path).parent))  # which applies the user's policy on pickles
    if not graph.exists():
        module = module.eval().to(device)
    elif device != "cpu":
        module = move_to_device_pass(torch.export.load(graph), device).module()
    return Served(module, names, graph.exists(), device)
