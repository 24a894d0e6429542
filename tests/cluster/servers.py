"""Real servers on loopback: Ray nodes, S3, PostgreSQL and MLflow."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from .processes import Process, answers, free_port

#: Keeps Ray's usage report, and its search for a cloud's metadata service, from opening a socket.
NO_CALLS_HOME = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "all_proxy": "none://none",
    "http_proxy": "",
    "https_proxy": "",
    "no_proxy": "localhost,127.0.0.1",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class RayCluster:
    """A head with no cores, as in cluster.yaml, and nodes that declare one GPU each."""

    def __init__(self, folder):
        self.folder = folder
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self.nodes = []
        self._started = 0
        self.head = self._start(gcs_server_port=port, num_cpus=0, num_gpus=0, include_dashboard=False)

    def add_node(self, *prefix, cores=1):
        self.nodes.append(self._start(*prefix, gcs_address=self.address, num_cpus=cores, num_gpus=1))

    def close(self):
        for node in [*self.nodes, self.head]:
            node.destroy()

    def _start(self, *prefix, tries=3, **parameters):
        self._started += 1
        parameters |= {"temp_dir": str(self.folder), "node_ip_address": "127.0.0.1"}
        node = Process(
            [*prefix, sys.executable, Path(__file__).with_name("ray_node.py"), json.dumps(parameters)],
            self.folder / f"node{self._started}.log",
            cwd=self.folder,
            env=os.environ | {"RAY_health_check_period_ms": "500", "RAY_worker_niceness": "0"},
        )
        try:
            node.until(lambda: "node started" in node.log.read_text())
        except BaseException:
            node.destroy()
            if tries > 1 and "timed out during startup" in node.log.read_text():
                return self._start(*prefix, tries=tries - 1, **parameters)
            raise
        return node


class Server:
    """One that can be stopped, and started again on the same port."""

    def __init__(self, command, log, **keywords):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._launch = lambda: Process([*command, self.port], log, **keywords)
        self.start()

    def start(self):
        self.process = self._launch()
        self.process.until(self.is_ready)

    def is_ready(self):
        return answers(self.port)


def postgres_programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if not found[-1]:
        pytest.skip("PostgreSQL is not installed")
    return Path(found[-1]).parent


@contextmanager
def postgres():
    """Yields the URI of an empty database."""
    programs = postgres_programs()
    owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with TemporaryDirectory() as folder:
        if owner:
            shutil.chown(folder, "nobody")
        data, place = f"{folder}/data", {"cwd": folder, **owner}
        create = [programs / "initdb", data, "--username=mlflow", "--auth=trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True, **place)
        command = [programs / "postgres", "-D", data, "-k", folder, "-h", "127.0.0.1", "-p"]
        server = Server(command, f"{folder}/log", **place)
        try:
            server.process.until(lambda: "ready to accept connections" in server.process.log.read_text())
            yield f"postgresql+psycopg2://mlflow@127.0.0.1:{server.port}/postgres"
        finally:
            server.process.send_signal(signal.SIGINT)  # a fast shutdown, which frees its shared memory
            server.process.wait()
