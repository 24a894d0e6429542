"""Replaces the last report's files with the new one's, and destroys nothing that a user wrote."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from bisweep.errors import UsageError
from bisweep.orchestrator.store.folder import write_json

FORMAT = 1
FOLDER = "report"
#: Lists what bisweep wrote, with checksums: a file that differs from it is the user's.
RECORD = ".written.json"

Written = set[tuple[str, str]]


def replace_report(folder: Path, files: Mapping[str, bytes]) -> list[str]:
    """Write the files, and return a warning for each file of the user's that had to make way."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        new = {(name, _checksum(contents)) for name, contents in files.items()}
        ours = _read_record(folder) | new
        _write_record(folder, ours)  # first, so that whatever an interruption leaves is known to be ours
        warnings = []
        for name in sorted({name for name, _ in ours}):
            path = folder / name
            found = _checksum(path.read_bytes()) if path.is_file() else None
            if (name, found) in ours:
                path.unlink()
            elif found and name in files:
                kept = path.rename(path.with_stem(f"{path.stem}.yours-{found[:8]}"))
                warnings.append(f"{path} is not as bisweep wrote it, so it is kept as {kept.name}")
        for name, contents in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(contents)
        _write_record(folder, new)
    except OSError as error:
        raise UsageError(f"cannot write the report: {error.filename or folder}: {error.strerror}") from None
    return warnings


def _read_record(folder: Path) -> Written:
    path = folder / RECORD
    if not path.exists():
        return set()
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        if record["format"] > FORMAT:
            raise ValueError("it is from a newer bisweep")
        inside = folder.resolve()
        listed = record["files"]
        return {(name, checksum) for name, checksum in listed if inside in (inside / name).resolve().parents}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read {path} ({error}); move {folder} away, and try again") from None


def _write_record(folder: Path, written: Written) -> None:
    write_json(folder / RECORD, {"format": FORMAT, "files": sorted(written)})


def _checksum(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
