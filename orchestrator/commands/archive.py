"""A finished sweep in one small file: its description, every run, and the curves of its winners."""

import json
import lzma
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from bisweep.errors import UsageError
from bisweep.files import replacing
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.summary import summary
from bisweep.orchestrator.model.run import CurvePoint, Run
from bisweep.orchestrator.model.spec import FORMAT, SweepSpec
from bisweep.orchestrator.store.folder import RESULT, check_ours, write_json, write_spec
from bisweep.orchestrator.store.ledger import FILE, Ledger
from bisweep.orchestrator.store.upgrade import upgraded

SUFFIX = ".json.xz"


def pack(folder: Path, archive: Path) -> None:
    sweep = Results(folder)
    if not sweep.complete:
        raise UsageError(f"{folder} is unfinished")
    spec = replace(sweep.spec, name=archive.name.removesuffix(SUFFIX), tracking_uri=None, command=None)
    # An archive outlives edits of bisweep's source. As across versions, the revision and the probe decide.
    spec.task_code = replace(spec.task_code, version="")
    every = [*sweep.runs, *sweep.superseded]
    shown = [run for run in every if run.is_showcase]
    curves = dict(zip((run.key for run in shown), sweep.curves(shown), strict=True))
    # Details may hold a data set's images, and provenance names machines.
    runs = [
        {"run": replace(run, details={}, provenance={}).to_json(), "curve": _short(curves.get(run.key, []))}
        for run in every
    ]
    text = json.dumps({"format": FORMAT, "manifest": spec.to_json(), "runs": runs}, separators=(",", ":"))
    archive.parent.mkdir(parents=True, exist_ok=True)
    with replacing(archive) as partial:
        partial.write_bytes(lzma.compress(text.encode()))


def unpack(archive: Path, folder: Path, without: Collection[str] = ()) -> Path:
    """Make a folder that `Results` and `bisweep report` open. It has no models, and no MLflow store."""
    document = _read(archive)
    spec = SweepSpec.from_json(upgraded(document["manifest"]))
    spec.groups = {name: group for name, group in spec.groups.items() if name not in without}
    kept = [entry for entry in document["runs"] if entry["run"]["method"] not in without]
    check_ours(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_spec(folder, spec)
    (folder / FILE).unlink(missing_ok=True)
    with closing(Ledger(folder)) as ledger:
        ledger.restore(
            [(Run(**entry["run"]), [(step, 0, row) for step, row in entry["curve"]]) for entry in kept]
        )
    write_json(folder / RESULT, {"format": FORMAT, **summary(Results(folder))})
    return folder


def spec_of(archive: Path) -> SweepSpec:
    return SweepSpec.from_json(upgraded(_read(archive)["manifest"]))


def _short(curve: list[CurvePoint]) -> list[CurvePoint]:
    """The curve to five digits, which are plenty for a figure, and halve the file."""
    return [(step, {name: x and float(f"{x:.5g}") for name, x in row.items()}) for step, row in curve]


def _read(archive: Path) -> Any:
    return json.loads(lzma.decompress(archive.read_bytes()))
