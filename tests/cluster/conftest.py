import math
import os
import secrets
import shutil
import sys
import urllib.request
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

pytest.register_assert_rewrite(f"{__package__}.sweeps")

from .machines import Network  # noqa: E402
from .processes import namespaces  # noqa: E402
from .servers import NO_CALLS_HOME, RayCluster, Server, postgres  # noqa: E402
from .sweeps import COMPARISON, TPE_WITH_PRUNING, Sweep  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in NO_CALLS_HOME.items():
            patch.setenv(name, value)
        yield patch


@pytest.fixture
def make_sweep(tmp_path_factory):
    made = []

    def make(*arguments, **keywords):
        made.append(Sweep(tmp_path_factory.mktemp("sweep"), *arguments, **keywords))
        return made[-1]

    yield make
    for sweep in made:
        sweep.hold_at(math.inf)
        if sweep.driver:
            sweep.driver.destroy()


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """TPE with pruning on one node of its own, and every socket that its processes listened on."""
    sweep = Sweep(tmp_path_factory.mktemp("undisturbed"), *TPE_WITH_PRUNING, "--workers", 1)
    try:
        sweep.hold_at(10)
        sweep.start(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1").reach(
            10
        )  # Linux's default, whatever `cluster` set
        sockets = [link for process in sweep.driver.family() for link in process.net_connections()]
        sweep.listeners = [link.laddr for link in sockets if link.status == "LISTEN"]
        sweep.hold_at(math.inf)
        sweep.finish()
    finally:
        sweep.driver.destroy()
    return sweep


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The comparison that others disturb, trained in one process."""
    sweep = Sweep(tmp_path_factory.mktemp("unbroken"), *COMPARISON, "--executor", "local", command="compare")
    try:
        printed = sweep.start().finish()
    finally:
        sweep.driver.destroy()
    assert [entry["searches"] for entry in printed["ranking"]] == [3, 3]
    return sweep


@pytest.fixture(scope="module")
def cluster(environment):
    """Token authentication is on, and every node is on loopback."""
    environment.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    environment.setenv("RAY_AUTH_MODE", "token")
    environment.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with TemporaryDirectory() as folder:  # pytest's folders are too long for a socket's path
        running = RayCluster(Path(folder))
        try:
            running.add_node()
            running.add_node()
            yield running
        finally:
            running.close()


@pytest.fixture
def s3(tmp_path):
    """A server with one bucket. `.storage` is for --storage, and `.listing()` names the bucket's objects."""
    server = Server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p"], tmp_path / "s3.log")
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{server.url}/bucket", method="PUT")).close()
        server.storage = f"s3://bucket/sweeps?scheme=http&endpoint_override=127.0.0.1:{server.port}"
        server.listing = lambda: direct.open(f"{server.url}/bucket?list-type=2").read().decode()
        yield server
    finally:
        server.process.destroy()


@pytest.fixture
def mlflow_server(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    with postgres() as database:
        stores = ["--backend-store-uri", database, "--artifacts-destination", tmp_path / "artifacts"]
        command = [sys.executable, "-m", "mlflow", "server", *stores, "--workers", 1, "--port"]
        server = Server(command, tmp_path / "mlflow.log", cwd=tmp_path)
        try:
            yield server
        finally:
            server.process.destroy()


@pytest.fixture
def network(tmp_path):
    if os.geteuid() or not all(
        map(shutil.which, ("/usr/sbin/sshd", "rsync", "ip", "git", "curl", "apt-get"))
    ):
        pytest.skip("pretend machines need root, sshd, rsync, ip, git, curl and apt-get")
    namespaces("--pid", "--fork", "--mount-proc", "--net")
    network = Network(tmp_path)
    yield network
    network.close()
