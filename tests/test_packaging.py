"""bisweep as users install it: from a wheel, and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PACKAGES = ("labels", "methods", "orchestrator", "search_spaces", "tasks")
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")


def call(*command, **keywords):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, since building leaves files behind."""
    copy = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(CHECKOUT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(CHECKOUT / "src", copy / "src", True, shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


def sweep_with(requirement, tmp_path):
    """Installs it apart, and sweeps in a folder where a user's own tasks.py lies."""
    site, home = tmp_path / "site", tmp_path / "home"
    call(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, requirement)
    home.mkdir()
    (home / "tasks.py").write_text("raise SystemExit('shadowed')")
    there = {
        "cwd": home,
        "env": os.environ | {"PYTHONPATH": str(site), "BISWEEP_DATA": str(tmp_path / "data")},
    }
    assert str(site) in call(sys.executable, "-c", "import bisweep.tasks as t; print(t.__file__)", **there)
    flags = ("--space", "quick", "--methods", "bome", "--steps", 10, "--seeds", 1, "--no-controls", "--json")
    result = json.loads(call(site / "bin/bisweep", "sweep", "cleaning-digits", *flags, **there))
    assert result["winners"]["bome"]["test"]["accuracy"]["mean"] > 0.8
    assert sorted(path.name for path in home.iterdir()) == ["sweeps", "tasks.py"]
    return result["out"]


def test_the_wheel_holds_every_file_and_runs_a_sweep(source, tmp_path):
    files = {path for package in PACKAGES for path in (source / package).rglob("*") if path.is_file()}
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"bisweep/{path.relative_to(source)}" for path in files}
    sweep_with(wheel, tmp_path)


@pytest.mark.slow
def test_an_install_from_git_runs_a_sweep_and_records_its_commit(source, tmp_path):
    from bisweep.orchestrator import Results

    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "-m", "Everything")):
        call(*git, *command)
    runs = Results(sweep_with(f"git+{source.as_uri()}", tmp_path)).runs
    assert {run.provenance["commit"] for run in runs} == {call(*git, "rev-parse", "HEAD").strip()}
