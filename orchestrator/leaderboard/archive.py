"""A finished sweep in one small file: its plan, every run, and the curves of the runs that saw test."""

import json
import lzma
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from bisweep.errors import UsageError
from bisweep.files import replacing
from bisweep.orchestrator.record.ledger import FILE, Ledger
from bisweep.orchestrator.record.manifest import FORMAT, MANIFEST, RESULT, check_ours, write_json
from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import CurvePoint, Run

SUFFIX = ".json.xz"


def pack(folder: Path, archive: Path) -> None:
    sweep = Results(folder)
    if not sweep.complete:
        raise UsageError(f"{folder} is unfinished")
    manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    manifest |= {"name": archive.name.removesuffix(SUFFIX), "tracking_uri": None, "command": None}
    every = [*sweep.runs, *sweep.superseded]
    # Details may hold a data set's images, and provenance names machines.
    runs = [
        {
            "run": replace(run, details={}, provenance={}).written(),
            "curve": _short(curve) if run.sees_test else [],
        }
        for run, curve in zip(every, sweep.curves(every), strict=True)
    ]
    text = json.dumps({"format": FORMAT, "manifest": manifest, "runs": runs}, separators=(",", ":"))
    archive.parent.mkdir(parents=True, exist_ok=True)
    with replacing(archive) as partial:
        partial.write_bytes(lzma.compress(text.encode()))


def unpack(archive: Path, folder: Path, without: Collection[str] = ()) -> Path:
    """Into a folder that `Results` and `bisweep report` open. It has no models, and no MLflow store."""
    document = _read(archive)
    plan = document["manifest"]["plan"]
    plan["groups"] = {name: group for name, group in plan["groups"].items() if name not in without}
    document["runs"] = [each for each in document["runs"] if each["run"]["method"] not in without]
    check_ours(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / MANIFEST, document["manifest"])
    (folder / FILE).unlink(missing_ok=True)
    with closing(Ledger(folder)) as ledger:
        ledger.restore(
            [
                (Run(**each["run"]), [(step, 0, row) for step, row in each["curve"]])
                for each in document["runs"]
            ]
        )
    write_json(folder / RESULT, {"format": FORMAT, **Results(folder).summary()})
    return folder


def outline_of(archive: Path) -> Outline:
    return Outline.read(_read(archive)["manifest"]["plan"])


def _short(curve: list[CurvePoint]) -> list[CurvePoint]:
    """Five digits are plenty for a figure, and halve the file."""
    return [(step, {name: x and float(f"{x:.5g}") for name, x in row.items()}) for step, row in curve]


def _read(archive: Path) -> Any:
    return json.loads(lzma.decompress(archive.read_bytes()))
