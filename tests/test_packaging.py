"""bisweep as users install it: from a clone, a wheel, an sdist and a git URL, and editable."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from bisweep.orchestrator import Results

from .cluster.packages import PROJECT, link_dependencies

CHECKOUT = Path(__file__).parents[1]
PACKAGES = ("labels", "methods", "orchestrator", "search_spaces", "tasks")
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")
LITTER = shutil.ignore_patterns("__pycache__", "*.egg-info")


def call(*command, **keywords):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, since building leaves files behind."""
    copy = tmp_path / "bisweep"
    for folder in (*PACKAGES, "src"):
        shutil.copytree(CHECKOUT / folder, copy / folder, symlinks=True, ignore=LITTER)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


def as_it_is(source):
    return source


def without_links(source):
    """As git checks it out on Windows: a link is a file that holds its target's name."""
    for package in PACKAGES:
        link = source / "src/bisweep" / package
        link.unlink()
        link.write_text(f"../../{package}")
    return source


def as_sdist(source):
    call(sys.executable, "-c", "from setuptools.build_meta import *; build_sdist('dist')", cwd=source)
    (sdist,) = source.glob("dist/*.tar.gz")
    return sdist


def build_wheel(project, folder):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, project)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(requirement, tmp_path):
    """Installs it apart, and returns how to run in a folder where a user's own tasks.py lies."""
    site, home = tmp_path / "site", tmp_path / "home"
    call(sys.executable, "-m", "pip", "install", *OFFLINE, "--no-compile", "--target", site, requirement)
    home.mkdir()
    (home / "tasks.py").write_text("raise SystemExit('shadowed')")
    return {
        "cwd": home,
        "env": os.environ | {"PYTHONPATH": str(site), "BISWEEP_DATA": str(tmp_path / "data")},
    }


@pytest.mark.parametrize("form", [as_it_is, without_links, as_sdist])
def test_the_wheel_holds_every_file_once(source, tmp_path, form):
    files = [path.relative_to(source) for package in PACKAGES for path in (source / package).rglob("*")]
    expected = [f"bisweep/{path}" for path in files if (source / path).is_file()]
    expected += [f"bisweep/{path.name}" for path in source.glob("src/bisweep/*") if path.name not in PACKAGES]
    with zipfile.ZipFile(build_wheel(form(source), tmp_path)) as wheel:
        assert sorted(name for name in wheel.namelist() if ".dist-info/" not in name) == sorted(expected)


def test_the_installed_command_runs_outside_the_checkout(source, tmp_path):
    there = install(without_links(source), tmp_path)
    where = "import importlib.util as util; print(util.find_spec('bisweep.tasks').origin)"
    assert call(sys.executable, "-c", where, **there).startswith(str(tmp_path / "site"))
    trial = call(tmp_path / "site/bin/bisweep", "run", "toy-minimax", "bome", "--steps", 3, "--json", **there)
    assert json.loads(trial)["status"] == "finished"


def environment_of(requirements, folder):
    """Makes a virtual environment with these alone. Returns its Python, its pip, and how to run there."""
    venv.create(folder, symlinks=True)
    link_dependencies([*requirements, "setuptools"], next(folder.glob("lib/*/site-packages")))
    python = folder / "bin/python"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return python, (sys.executable, "-m", "pip", "--python", python), {"env": variables}


@pytest.mark.parametrize("form", [as_it_is, without_links])
def test_an_editable_install_is_found_beside_a_folder_named_bisweep(source, tmp_path, form):
    python, pip, there = environment_of([], tmp_path / "venv")
    call(*pip, "install", *OFFLINE, "--editable", form(source), **there)
    where = "import importlib.util as u; print(*(u.find_spec(f'bisweep.{p}').origin for p in %r), sep='\\n')"
    for folder in (source.parent, source):
        found = call(python, "-c", where % [*PACKAGES], cwd=folder, **there).splitlines()
        assert [Path(path).resolve() for path in found] == [
            source / name / "__init__.py" for name in PACKAGES
        ]


@pytest.mark.slow
def test_the_readmes_commands_need_only_what_is_declared(source, tmp_path):
    _, pip, there = environment_of(["bisweep"], source / ".venv")
    call(*pip, "install", "--no-build-isolation", "--no-index", ".", cwd=source, **there)
    readme = (source / "README.md").read_text(encoding="utf-8").replace("\\\n", "")
    command = shlex.split(re.search(r"\.venv/bin/bisweep compare .*", readme)[0])
    smaller = ["--cost", 20, "--trials", 2, "--searches", 2, "--seeds", 1, "--workers", 1, "--json"]
    result = json.loads(call(*command, *smaller, cwd=source, **there))
    assert len(result["ranking"]) > 1 and Path(result["report"]).is_file()
    winners = [winner for task in result["tasks"].values() for winner in task["winners"].values()]
    assert all(winner["seeds"][0]["model"] for winner in winners)


@pytest.mark.parametrize("name", ["cloudpickle", "ray", "torch"])
def test_a_library_whose_private_parts_are_used_is_held_to_the_tested_minor_version(name):
    (bounds,) = (need.specifier for need in map(Requirement, PROJECT["dependencies"]) if need.name == name)
    major, minor = map(int, version(name).split(".")[:2])
    assert f"{major}.{minor}.99" in bounds and f"{major}.{minor + 99}" not in bounds


def run_the_readmes_sweep(requirement, tmp_path):
    """Holds its winners to those of 0.1.0, and returns its folder."""
    with tarfile.open(CHECKOUT / "tests/release/0.1.0/stored.tar.xz") as archive:
        pinned = json.load(archive.extractfile("expected/default.json"))
    there, released = install(requirement, tmp_path), pinned["result"]
    result = json.loads(call(tmp_path / "site/bin/bisweep", "sweep", *pinned["arguments"], "--json", **there))
    assert sorted(path.name for path in there["cwd"].iterdir()) == ["sweeps", "tasks.py"]
    assert list(result["winners"]) == list(released["winners"])
    for method, winner in result["winners"].items():
        was = released["winners"][method]
        best = pytest.approx(was["metrics"]["val2_loss"], rel=1e-4)
        # BOME's best three differ only in η, and by no more than processors' rounding does.
        level = [t for t in released["trials"] if t["method"] == method and t["metrics"]["val2_loss"] == best]
        assert any(trial["settings"].items() <= winner["settings"].items() for trial in level)
        assert winner["test"]["accuracy"] == pytest.approx(was["test"]["accuracy"], abs=0.005)
    return result["out"]


@pytest.mark.endurance
def test_the_readmes_sweep_from_a_wheel(source, tmp_path):
    run_the_readmes_sweep(build_wheel(source, tmp_path), tmp_path)


@pytest.mark.endurance
def test_the_readmes_sweep_from_a_git_url_records_its_commit(source, tmp_path):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "-m", "Everything")):
        call(*git, *command)
    runs = Results(run_the_readmes_sweep(f"git+{source.as_uri()}", tmp_path)).runs
    assert {run.provenance["commit"] for run in runs} == {call(*git, "rev-parse", "HEAD").strip()}
