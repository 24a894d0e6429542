"""What tests share, so that few of them pay for importing torch, starting Ray or migrating a database."""

import gc
import io
import json
import os
import socket
import sqlite3
import sys
import urllib.request
from contextlib import closing, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from bisweep.methods import METHODS
from bisweep.orchestrator.cli.parser import main
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning import plugins
from bisweep.orchestrator.training.packing import Placement
from bisweep.tasks import TASKS, DataError

#: Keeps Ray on loopback. It is not left in the environment, where the tests' own clusters would find it.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
with patch.dict(os.environ, ON_LOOPBACK), suppress(ImportError):  # most GPU checks need torch alone
    import ray

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
torch.set_num_threads(1)
gc.set_threshold(200_000)  # as the command does: torch, Ray and MLflow make a million lasting objects


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """The notes of which pickles this account wrote stay out of the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under pytest-xdist, tests that share a costly fixture go to one process, so that it is made once."""
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker(pytest.mark.cuda)
        if "undisturbed" in item.fixturenames or "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("cluster"))
        elif "digits_sweep" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("digits"))
        elif not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.xdist_group(str(item.path.relative_to(item.config.rootpath))))


@pytest.fixture(scope="session")
def shared_ray(shared_migrations):
    """One small Ray for this process. `sweep()`, `tune.run` and `command` use it, and leave it running.

    Its workers keep the folder and the environment that it started in. Each imports torch anew for every
    sweep, so pass `workers=1` unless the test is about several.
    """
    from bisweep.orchestrator.execution import ray_cluster

    with patch.dict(os.environ, ray_cluster._LOCAL):
        ray_cluster._start(Options(workers=2))
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def shared_migrations(tmp_path_factory):
    """A new `mlflow.db` that this process opens starts as a copy of one that is already migrated."""
    from mlflow import MlflowClient
    from sqlalchemy import Engine, event

    template = tmp_path_factory.mktemp("migrated") / "template.db"
    MlflowClient(f"sqlite:///{template}").search_experiments()

    @event.listens_for(Engine, "connect")
    def fill(database, _):
        if isinstance(database, sqlite3.Connection):
            path = Path(database.execute("PRAGMA database_list").fetchone()[2])
            if "mlflow.db" in path.name and path.stat().st_size == 0:
                with closing(sqlite3.connect(template)) as migrated:
                    migrated.backup(database)

    yield
    event.remove(Engine, "connect", fill)


@pytest.fixture
def registries(tmp_path):
    """What a test registers, and the plugins that it loads, are forgotten after it."""
    plugins.load_plugins()
    before = [(registry, dict(registry)) for registry in (METHODS, TASKS, plugins._loaded)]
    path = list(sys.path)
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)
    sys.path[:] = path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def without_ray(monkeypatch, shared_migrations):
    """Whole sweeps run in this process, whichever executor they name. Returns the list of their jobs."""
    from bisweep.orchestrator.commands.sweep import EXECUTORS
    from bisweep.orchestrator.execution.local import LocalExecutor

    jobs = []

    class Recording(LocalExecutor):
        def placement(self, task):
            return Placement("cpu", 1, 2**32)

        def run_job(self, job, queue, setup):
            jobs.append(job)
            super().run_job(job, queue, setup)

    monkeypatch.setitem(EXECUTORS, "ray", Recording)
    return jobs


@pytest.fixture
def trained(without_ray, monkeypatch, tmp_path, registries):
    """`without_ray`, in a new folder."""
    monkeypatch.chdir(tmp_path)
    return without_ray


@pytest.fixture
def unrendered(monkeypatch):
    """A report's figures are built, but not rendered, which is most of its time."""
    from bisweep.orchestrator.report.figures.canvas import Canvas
    from bisweep.orchestrator.report.items import Picture

    def picture(_, stem, caption, unfinished):
        return Picture(stem, caption, 1, {"pdf": b"", "png": b""})

    monkeypatch.setattr(Canvas, "picture", picture)
    monkeypatch.setattr(Picture, "preview", "")


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


@pytest.fixture(scope="session")
def command():
    """Runs the command line in this process. The result has `stdout`, `stderr` and, with --json, `json`."""

    def call(*arguments, expect=0):
        arguments = list(map(str, arguments))
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            try:
                status = main(arguments)
            except SystemExit as stop:  # argparse's
                status = stop.code
        result = SimpleNamespace(stdout=stdout.getvalue(), stderr=stderr.getvalue())
        assert status == expect, result.stderr
        if "--json" in arguments and result.stdout:
            result.json = json.loads(result.stdout, parse_constant=refuse_constant)
        return result

    return call


@pytest.fixture
def offline(monkeypatch):
    """Downloads fail, as on a machine with no network."""

    def refuse(*arguments, **keywords):
        raise urllib.error.URLError(socket.gaierror("no network"))

    monkeypatch.setattr(urllib.request.OpenerDirector, "open", refuse)


@pytest.fixture
def needs_data(offline):
    """Call it with a task: the test skips unless that task's data is already on this machine."""

    def check(task):
        try:
            task.prepare()
        except DataError as error:
            pytest.skip(f"the data is absent: {error}")
        return task

    return check


@pytest.fixture(scope="session")
def cuda():
    """The GPU. `-m cuda` selects the tests that ask for it."""
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device("cuda")
