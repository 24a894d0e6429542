"""What a winner's run learned: v and θ, and the model that waits to be logged to MLflow."""

import io
from pathlib import Path
from typing import Any

import torch

from bisweep.files import replacing

FORMAT = 1
FOLDER = "learned"
#: The ends of the files' names, after the run's key.
VARIABLES, MODEL = "pt", "model.pkl"


def learned_path(folder: Path, key: str, kind: str) -> Path:
    return folder / FOLDER / f"{key}.{kind}"


def keep(folder: Path, key: str, kind: str, contents: bytes) -> None:
    (folder / FOLDER).mkdir(exist_ok=True)
    with replacing(learned_path(folder, key, kind)) as partial:
        partial.write_bytes(contents)


def serialised(variables: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **variables}, buffer)
    return buffer.getvalue()
