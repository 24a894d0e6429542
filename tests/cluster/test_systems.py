"""Other systems, stood in for: a Slurm node, Windows, and the libraries of older distributions."""

import os
import re
import sqlite3
import tomllib
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
from packaging.requirements import Requirement
from ray._private import ray_constants, worker
from ray._private.runtime_env import uv_runtime_env_hook

from bisweep.errors import SweepStopped
from bisweep.orchestrator.codehash.reach import is_users_file
from bisweep.orchestrator.execution import ray_cluster as cluster
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.tracking.store import Store
from bisweep.orchestrator.training.devices import usable_cores, usable_memory

CHECKOUT = Path(__file__).parents[2]
GIB = 2**30


@pytest.fixture
def big_node(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(128)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=512 * GIB))
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda cores: cores)
    for name in ("SLURM_CPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


@pytest.mark.parametrize(
    ("allotted", "cores", "gibibytes"),
    [
        ({}, 128, 512),
        ({"CPUS_ON_NODE": "8", "MEM_PER_CPU": "2048"}, 8, 16),
        ({"CPUS_ON_NODE": "8", "MEM_PER_NODE": "4096"}, 8, 4),
        ({"CPUS_ON_NODE": "8", "MEM_PER_GPU": "3072", "GPUS_ON_NODE": "2"}, 8, 6),
        ({"CPUS_ON_NODE": "8", "MEM_PER_NODE": "0"}, 8, 512),
    ],
)
def test_a_job_keeps_to_what_slurm_allots(big_node, allotted, cores, gibibytes):
    for name, value in allotted.items():
        big_node.setenv(f"SLURM_{name}", value)
    assert (usable_cores(), usable_memory()) == (cores, gibibytes * GIB)


def test_ray_is_given_only_the_cores_of_the_affinity_mask(big_node):
    def stop(**asked):
        raise RuntimeError(f"{asked['num_cpus']} cores")

    big_node.setattr(os, "sched_getaffinity", lambda process: {3, 4, 5})
    big_node.setattr(ray, "is_initialized", lambda: False)
    big_node.setattr(ray, "shutdown", lambda: None)
    big_node.setattr(ray, "init", stop)
    with pytest.raises(SweepStopped, match="3 cores"), cluster.connected(Options()):
        pass


def test_a_ray_that_is_too_slow_to_start_gets_further_tries(monkeypatch):
    def time_out(**asked):
        tries.append(asked)
        raise Exception("The current node timed out during startup.")

    tries = []
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(ray, "init", time_out)
    with pytest.raises(SweepStopped, match="Ray did not start"), cluster.connected(Options()):
        pass
    assert len(tries) == 3


@pytest.mark.parametrize(("given", "is_sent"), [("", False), ("1", True)])
def test_uv_run_does_not_send_the_current_folder_unless_asked(monkeypatch, tmp_path, given, is_sent):
    def stop(**asked):
        raise RuntimeError(worker._maybe_modify_runtime_env(asked["runtime_env"], False))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", given)
    if not given:
        monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)  # as its import leaves it
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "bisweep"])
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(ray, "init", stop)
    with pytest.raises(SweepStopped, match="setup_hook") as stopped, cluster.connected(Options()):
        pass
    assert ("working_dir" in str(stopped.value)) == is_sent


def test_a_package_that_module_load_puts_on_the_path_is_not_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "library-1.0.dist-info").mkdir()
    (tmp_path / "library-1.0.dist-info/RECORD").write_text("library/core.py,,\nsingle.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = ("library/core.py", "single.py", "mine.py", "helpers/core.py")
    assert [is_users_file(str(tmp_path / name)) for name in names] == [False, False, True, True]


def test_no_statement_needs_a_newer_sqlite_than_rocky_8_has():
    since_3_27 = r"ON CONFLICT DO UPDATE|\bRETURNING\b|DROP COLUMN|VACUUM INTO|\bsqlite_schema\b|\) STRICT\b"
    sources = {path: path.read_text(encoding="utf-8") for path in CHECKOUT.glob("orchestrator/**/*.py")}
    assert any("ON CONFLICT" in text for text in sources.values())
    assert [path for path, text in sources.items() if re.search(since_3_27, text)] == []


def test_an_sqlite_too_old_for_mlflow_is_named_before_any_work(command, monkeypatch, tmp_path):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    assert (
        "SQLite 3.31 or newer" in command("sweep", "toy-minimax", "--out", tmp_path / "out", expect=2).stderr
    )
    assert not (tmp_path / "out").exists()


def test_the_sqlalchemy_that_leaves_a_url_encoded_is_ruled_out():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (bound,) = (need for need in map(Requirement, project["dependencies"]) if need.name == "sqlalchemy")
    assert "2.0.44" not in bound.specifier


def test_no_database_is_left_open_for_windows_to_refuse_to_move(tmp_path, shared_migrations):
    def databases():
        return {file.path for file in psutil.Process().open_files() if "mlflow.db" in file.path}

    before, folder = databases(), tmp_path / "my résumé"
    folder.mkdir()
    client, experiment = Store(folder, SimpleNamespace(tracking_uri=None, experiment="mine", id="0")).open()
    assert client.get_experiment(experiment).name == "mine"
    assert databases() <= before
    assert [path.name for path in tmp_path.glob("*/*")] == ["mlflow.db"]
