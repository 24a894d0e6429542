"""What a winner's run learned: v and θ, and the pickled model that waits to be logged to MLflow.

A folder may come from anyone, and loading a pickle runs its code. So this account notes the checksum of each
pickle that its own sweeps write, outside the folder, and loads no other.
"""

import hashlib
import io
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from bisweep.errors import UsageError
from bisweep.files import replacing

FORMAT = 1
FOLDER = "learned"
#: The ends of the files' names, after the run's key.
VARIABLES, MODEL = "pt", "model.pkl"

#: The notes of this process, which suffice if the account's folder cannot be written.
_written_here: set[Path] = set()


def learned_path(folder: Path, key: str, kind: str) -> Path:
    return folder / FOLDER / f"{key}.{kind}"


def keep(folder: Path, key: str, kind: str, contents: bytes) -> None:
    if kind == MODEL:
        _written_here.add(note := _note_of(contents))
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    (folder / FOLDER).mkdir(exist_ok=True)
    with replacing(learned_path(folder, key, kind)) as partial:
        partial.write_bytes(contents)


def serialised(variables: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **variables}, buffer)
    return buffer.getvalue()


def has_variables(folder: Path, key: str) -> bool:
    """Whether the run's file of v and θ is there, and whole."""
    try:
        with zipfile.ZipFile(learned_path(folder, key, VARIABLES)) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def read_variables(folder: Path, key: str) -> dict[str, Any]:
    path = learned_path(folder, key, VARIABLES)
    if not has_variables(folder, key):
        raise UsageError(
            f"{path} is {'damaged' if path.exists() else 'missing'}. "
            "The sweep's own command makes it again, unless the run is from bisweep 0.1, which kept "
            "no v or θ."
        )
    return {name: value for name, value in torch.load(path, weights_only=True).items() if name != "format"}


def own_model(folder: Path, key: str) -> bytes | None:
    """The run's pickled model, if it is waiting and this account wrote it."""
    if not (path := learned_path(folder, key, MODEL)).is_file():
        return None
    note = _note_of(contents := path.read_bytes())
    return contents if note in _written_here or note.exists() else None


def discard_model(folder: Path, key: str) -> None:
    if contents := own_model(folder, key):
        with suppress(OSError):
            _note_of(contents).unlink()
    learned_path(folder, key, MODEL).unlink(missing_ok=True)


def _note_of(contents: bytes) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "bisweep" / "own-models" / hashlib.sha256(contents).hexdigest()
