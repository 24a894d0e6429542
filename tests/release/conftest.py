"""Each folder here holds what one release wrote and offered; `pin.py` makes them."""

import json
import tarfile
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import pytest

from bisweep.methods import METHODS
from bisweep.tasks import TASKS

RELEASES = sorted(archive.parent for archive in Path(__file__).parent.glob("*/stored.tar.xz"))


@dataclass(frozen=True)
class Release:
    version: str
    #: Where its user worked: their input files and their sweeps.
    home: Path

    def expected(self, name):
        return json.loads((self.home / f"expected/{name}.json").read_text(encoding="utf-8"))


def unpack(pinned, home):
    with tarfile.open(pinned / "stored.tar.xz") as archive:
        archive.extractall(home, filter="data")
    return Release(pinned.name, home)


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def pinned(request):
    return request.param


@pytest.fixture
def untouched(pinned, tmp_path):
    """A copy of the user's folder that no other test has opened."""
    return unpack(pinned, tmp_path)


@pytest.fixture(scope="module")
def release(pinned, tmp_path_factory):
    """A copy of the user's folder in which the module's tests run. Its plug-in is loaded once."""
    unpacked = unpack(pinned, tmp_path_factory.mktemp("released"))
    with chdir(unpacked.home):
        yield unpacked
    for registry in (METHODS, TASKS):
        for name in [name for name, kind in registry.items() if not kind.__module__.startswith("bisweep.")]:
            del registry[name]


@pytest.fixture(scope="session")
def assert_holds():
    """Asserts that a JSON value holds a released one. Later versions may add keys."""

    def check(found, released, where="", rel=2e-3):
        if isinstance(released, dict):
            assert isinstance(found, dict) and released.keys() <= found.keys(), where
            for key, value in released.items():
                # Clocks and ids are of one run, and float32 rounding may tip a row of an accuracy.
                if key in ("seconds", "training_seconds", "out", "tracking_uri", "model", "warnings"):
                    assert type(found[key]) is type(value), f"{where}/{key}"
                elif "accuracy" in key and isinstance(value, float):
                    assert found[key] == pytest.approx(value, abs=0.01), f"{where}/{key}"
                elif key == "multiplier" and "gap" in released:  # BOME's follows a gap of a few roundings
                    check(found[key], value, f"{where}/{key}", 10 * rel)
                else:
                    check(found[key], value, f"{where}/{key}", 1e-9 if key == "settings" else rel)
        elif isinstance(released, list):
            assert len(found) == len(released), where
            for index, (one, other) in enumerate(zip(found, released, strict=True)):
                check(one, other, f"{where}/{index}", rel)
        elif isinstance(released, float):
            assert found == pytest.approx(released, rel=rel, abs=rel), where
        else:
            assert found == released, where

    return check
