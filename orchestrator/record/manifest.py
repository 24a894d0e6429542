"""A sweep's folder: what it was started with, and who may write to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import bisweep
from bisweep.errors import SweepStopped, UsageError
from bisweep.files import replacing
from bisweep.orchestrator.record.outline import Outline

FORMAT = 2
MANIFEST = "sweep.json"
RESULT = "result.json"
#: Marks a folder of `compare`, and lists its tasks.
COMPARISON = "compare.json"
LOCK = "sweep.lock"
_HARMLESS = {LOCK, ".DS_Store", "lost+found"}


@dataclass(frozen=True)
class Manifest:
    name: str
    outline: Outline
    data_checksum: str
    #: None for the SQLite store inside the folder. Never holds a password.
    tracking_uri: str | None
    command: str | None
    id: str = ""
    format: int = FORMAT
    #: Of the bisweep that last worked on the sweep.
    version: str = bisweep.__version__
    #: Warnings that stay with the results, by the method that they are about, or by some other key.
    lasting_warnings: dict[str, str] = field(default_factory=dict)

    @property
    def plan(self) -> dict[str, Any]:
        return self.outline.written()

    @property
    def experiment(self) -> str:
        """Its name in MLflow, where other people's sweeps may have the same `name`."""
        return f"{self.name} ({self.id[:8]})"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UsageError(f"{folder} holds no sweep: it has no {MANIFEST}")
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if (written_in := int(document["format"])) <= FORMAT:
            outline = Outline.read(document.pop("plan"))
            return Manifest(outline=outline, **{"version": "0.1.0"} | document)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is not bisweep's: {error!r}") from None
    raise UsageError(f"{folder} is in format {written_in}, from a newer bisweep; this one reads {FORMAT}")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    document = {
        each.name: getattr(manifest, each.name) for each in fields(manifest) if each.name != "outline"
    }
    write_json(folder / MANIFEST, document | {"plan": manifest.plan})


def write_json(path: Path, value: Any) -> None:
    try:
        with replacing(path) as partial:
            partial.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    except OSError as error:
        raise SweepStopped(f"cannot write {path}: {error.strerror}") from error


def check_ours(folder: Path, marker: str = MANIFEST) -> None:
    """It must be new, empty, or have the file that marks it as bisweep's."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out {folder} is a file; name a folder")
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if marker not in names and (foreign := sorted(names - _HARMLESS - {f"{marker}.partial"})):
        raise UsageError(f"--out {folder} holds something else ({foreign[0]}); name a new or empty folder")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system drops the lock when its holder dies. What it left half written is removed."""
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
        for pattern in ("*.json.partial", "*.db*.partial*", "learned/*.partial"):
            for stale in folder.glob(pattern):
                stale.unlink()
        yield
    finally:
        with suppress(OSError):  # while it is held, so that nobody locks a file that is about to go
            (folder / LOCK).unlink()
        lock.release()
        with suppress(OSError):  # if nothing came to be written
            folder.rmdir()
