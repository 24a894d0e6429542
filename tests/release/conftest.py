"""Each folder here holds what one release wrote; `pin.py` makes them."""

import json
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Release:
    #: Where its user worked: their input files and their sweeps.
    home: Path

    def expected(self, name):
        return json.loads((self.home / f"expected/{name}.json").read_text(encoding="utf-8"))

    def command(self, name):
        expected = self.expected(name)
        return [expected.get("command", "sweep"), *expected["arguments"]]

    def sweep_folder(self, name):
        """In a comparison, that of its one task."""
        (manifest,) = (self.home / self.expected(name)["folder"]).glob("**/sweep.json")
        return manifest.parent


@pytest.fixture(params=sorted(archive.parent.name for archive in HERE.glob("*/stored.tar.xz")))
def version(request):
    return request.param


@pytest.fixture
def release(version, tmp_path, monkeypatch, registries):
    """A new copy of the user's folder, in which the test runs."""
    with tarfile.open(HERE / version / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Release(tmp_path)


@pytest.fixture(scope="session")
def assert_holds():
    """Asserts that a JSON value holds a released one. Later versions may add keys."""

    def check(found, released, where="", rel=2e-3):
        if isinstance(released, dict):
            assert isinstance(found, dict) and released.keys() <= found.keys(), where
            for key, value in released.items():
                # Clocks and ids are of one run, and float32 rounding may tip a row of a count.
                if key in ("seconds", "training_seconds", "out", "tracking_uri", "model", "warnings"):
                    assert type(found[key]) is type(value), f"{where}/{key}"
                elif rel and isinstance(value, float) and re.search("accuracy|/f1|/auroc", f"{where}/{key}"):
                    assert found[key] == pytest.approx(value, abs=0.01), f"{where}/{key}"
                elif rel and key == "oracle_cost" and re.match("/controls/(?!frozen_v)", where):
                    assert found[key] > 0, where  # rounding decides when a plain control's L-BFGS stops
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
