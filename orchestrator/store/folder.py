"""A sweep's folder: its description, and who may write to it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bisweep.errors import SweepStopped, UsageError
from bisweep.files import replacing
from bisweep.orchestrator.model.spec import FORMAT, SweepSpec
from bisweep.orchestrator.store.upgrade import upgraded

#: Where a folder goes if no `--out` names it.
DEFAULT_PARENT = Path("sweeps")
SPEC = "sweep.json"
RESULT = "result.json"
#: Marks a folder of `compare`, and lists its tasks.
COMPARISON = "compare.json"
LOCK = "sweep.lock"
_HARMLESS = {LOCK, ".DS_Store", "lost+found"}


def read_spec(folder: Path) -> SweepSpec:
    if not (folder / SPEC).is_file():
        raise UsageError(f"{folder} holds no sweep: it has no {SPEC}")
    with _document(folder / SPEC) as document:
        spec = SweepSpec.from_json(upgraded(document))
        if not re.fullmatch("[0-9a-f]+", spec.id):  # a folder is named after it
            raise ValueError(f"its id is {spec.id!r}")
        return spec


def write_spec(folder: Path, spec: SweepSpec) -> None:
    write_json(folder / SPEC, spec.to_json())


def sweep_folders(folder: Path) -> dict[str, Path]:
    """The folder itself; or, if `compare` or `leaderboard` made it, one for each task, by its key."""
    if not (folder / COMPARISON).is_file():
        return {folder.name: folder}
    with _document(folder / COMPARISON) as document:
        found = {name: (folder / name).resolve() for name in document["tasks"]}
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in found):
            raise ValueError("it names a folder outside its own")
        return found


@contextmanager
def _document(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file with a format version. Any fault in reading or using it is the file's."""
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if document["format"] <= FORMAT:
            yield document
            return
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is not bisweep's: {error!r}") from None
    raise UsageError(
        f"{path.parent} is in format {document['format']}, from a newer bisweep; this one reads {FORMAT}"
    )


def write_json(path: Path, value: Any) -> None:
    try:
        with replacing(path) as partial:
            partial.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    except OSError as error:
        raise SweepStopped(f"cannot write {path}: {error.strerror}") from error


def check_ours(folder: Path, marker: str = SPEC) -> None:
    """Refuse a folder that holds anything, unless it has the file that marks it as bisweep's."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out {folder} is a file; name a folder")
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if marker not in names and (foreign := sorted(names - _HARMLESS - {f"{marker}.partial"})):
        raise UsageError(f"--out {folder} holds something else ({foreign[0]}); name a new or empty folder")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other sweeps out of the folder, and remove what a killed one left half written.

    The operating system drops the lock when its holder dies.
    """
    lock = FileLock(folder / LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)
    except Timeout:
        raise UsageError(
            f"another sweep is writing to {folder}; wait for it, or name another --out"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot write to --out {folder}: {error.strerror}") from None
    try:
        for pattern in ("*.json.partial", "*.db*.partial*", "optuna.log.*", "learned/*.partial"):
            for stale in folder.glob(pattern):
                stale.unlink()
        yield
    finally:
        with suppress(OSError):  # while it is held, so that nobody locks a file that is about to go
            (folder / LOCK).unlink()
        lock.release()
        with suppress(OSError):  # if nothing came to be written
            folder.rmdir()
