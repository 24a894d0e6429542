"""A sweep's folder: what it was started with, and who may write to it."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bisweep.errors import SweepStopped
from bisweep.methods import UsageError
from bisweep.orchestrator.record.differences import differences

FORMAT = 1
MANIFEST = "sweep.json"
RESULT = "result.json"
LOCK = "sweep.lock"
_HARMLESS = {LOCK, f"{MANIFEST}.partial", ".DS_Store", "lost+found"}


@dataclass(frozen=True)
class Manifest:
    name: str
    #: `Plan.written()`.
    plan: dict[str, Any]
    data_checksum: str
    #: None for the SQLite store inside the folder. Never holds a password.
    tracking_uri: str | None
    command: str | None
    id: str = ""
    format: int = FORMAT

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
        written_in = int(document["format"])
        manifest = Manifest(**document) if written_in <= FORMAT else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged, or is not bisweep's: {error!r}") from None
    if manifest is None:
        raise UsageError(f"{folder} is in format {written_in}, from a newer bisweep; this one reads {FORMAT}")
    return manifest


def write_json(path: Path, value: Any) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise SweepStopped(f"cannot write {path}: {error.strerror}") from error


def check_ours(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out {folder} is a file; name a folder")
    if (folder / MANIFEST).exists():
        read_manifest(folder)
    elif folder.exists() and (foreign := sorted({path.name for path in folder.iterdir()} - _HARMLESS)):
        raise UsageError(f"--out {folder} holds something else ({foreign[0]}); name a new or empty folder")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system drops the lock when its holder dies, however it dies."""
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
        yield
    finally:
        lock.release()


def reconcile(folder: Path, asked: Manifest) -> Manifest:
    """The manifest to go on with: a new one, or the folder's own if `asked` only continues or widens it."""
    if not (folder / MANIFEST).exists():
        return replace(asked, id=uuid.uuid4().hex)
    stored = read_manifest(folder)
    found = differences(stored.plan, asked.plan)
    if not found and stored.data_checksum != asked.data_checksum:
        found.append(f"the data's checksum was {stored.data_checksum}, and is now {asked.data_checksum}")
    if stored.tracking_uri != asked.tracking_uri:
        was, now = (uri or "the folder's own" for uri in (stored.tracking_uri, asked.tracking_uri))
        found.append(f"the MLflow store was {was}, and is now {now}")
    if found:
        listed = "".join(f"\n  - {difference}" for difference in found)
        raise UsageError(
            f"{folder} holds a different sweep:{listed}\nRepeat its command, or name another --out."
        )
    return replace(stored, plan=asked.plan, command=asked.command)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, asdict(manifest))
