"""Pretend machines, each with its own processes, /tmp, home, network interface and sshd.

`ray stop` ends processes by name, so it must see no others: every command here, the laptop's included, runs
as an unprivileged user inside a PID namespace. The network leads nowhere else.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from .packages import link_dependencies
from .processes import PATIENCE_SECONDS, Process
from .servers import NO_CALLS_HOME

HERE = Path(__file__).parent
PROJECT = HERE.parents[1]
USER_ID = 54321
#: The switch's own address, where moto answers. The subnets of moto's default VPC lie in its /16.
SWITCH = "172.31.255.1"
ENVIRONMENT = NO_CALLS_HOME | {
    "PATH": "/run/bin:/run/python/bin:/usr/bin:/bin",
    "LD_LIBRARY_PATH": "/run/python/lib",
    "PYTHONPATH": "/run/shared/packages",
    "LANG": "C.UTF-8",
    "PIP_CONFIG_FILE": "/dev/null",
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # sic: this turns isolation off
    "no_proxy": f"localhost,127.0.0.1,{SWITCH},172.31.0.0/16",
    "AWS_DEFAULT_REGION": "us-west-2",
    "AWS_ENDPOINT_URL": f"http://{SWITCH}:4566",
    "RAY_worker_niceness": "0",  # or, on a busy machine, workers would hardly run
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "100000000",
}


class Machine:
    def __init__(self, network, name, address):
        self.network, self.home = network, network.folder / name
        self.home.mkdir(exist_ok=True)
        exports = (f"export {key}={shlex.quote(value)}\n" for key, value in ENVIRONMENT.items())
        (self.home / ".profile").write_text("".join(exports))
        os.chown(self.home, USER_ID, USER_ID)
        mounts = [self.home, network.shared, sys.base_prefix, sysconfig.get_path("purelib")]
        apart = ["--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts", "--ipc"]
        self.process = Process(
            ["unshare", *apart, "bash", HERE / "boot.sh", name, *mounts], network.folder / f"{name}.log"
        )
        network.machines[name] = self
        self.process.until(lambda: "booted" in self.process.log.read_text())
        self.init = self.process.family()[1].pid
        port = f"port{self.init}"
        ip(network.switch.pid, f"link add name {port} type veth peer name eth0 netns {self.init}")
        ip(network.switch.pid, f"link set {port} master lan up")
        ip(
            self.init,
            f"address add {address}/16 dev eth0",
            "link set eth0 up",
            f"route add default via {SWITCH}",
        )

    def start(self, script):
        enter = ["nsenter", f"--target={self.init}", "--pid", "--mount", "--net", "--uts", "--ipc"]
        user = ["setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups", "--reset-env"]
        self.network.commands += 1
        log = self.network.folder / f"command{self.network.commands}.log"
        return Process([*enter, *user, "bash", "--login", "-c", f"set -e; cd; {script}"], log)

    def run(self, script):
        process, deadline = self.start(script), time.monotonic() + PATIENCE_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            self.network.follow_cloud()
            time.sleep(0.3)
        assert process.returncode == 0, f"{script}\n{process.log.read_text()}"
        return process.log.read_text()


class Network:
    def __init__(self, folder):
        self.folder, self.shared = folder, folder / "shared"
        self.shared.mkdir()
        os.chown(self.shared, USER_ID, USER_ID)
        self.machines, self.commands, self.cloud = {}, 0, None
        lan = f"ip link set lo up; ip link add name lan type bridge; ip address add {SWITCH}/16 dev lan"
        script = f"set -e; {lan}; ip link set lan up; echo ready; exec sleep infinity"
        self.switch = Process(["unshare", "--net", "sh", "-c", script], folder / "switch.log")
        self.switch.until(lambda: "ready" in self.switch.log.read_text())

    def offer(self, requirement):
        """Let the machines find what pip would install for this requirement, and no other package."""
        link_dependencies([requirement, "setuptools"], self.shared / "packages", Path("/run/installed"))

    def laptop(self):
        """With a checkout of the project, as it stands, in ~/bisweep."""
        laptop = Machine(self, "laptop", "172.31.255.2")
        checkout = laptop.home / "bisweep"
        for name in ("cluster", "examples", "labels", "methods", "orchestrator", "search_spaces", "tasks"):
            shutil.copytree(PROJECT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in (
            ".gitignore",
            "LICENSE",
            "README.md",
            "cluster.yaml",
            "cluster-lab.yaml",
            "pyproject.toml",
            "setup.py",
        ):
            shutil.copy(PROJECT / name, checkout)
        shutil.copytree(
            PROJECT / "src", checkout / "src", True, shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
        subprocess.run(["chown", "-hR", f"{USER_ID}:{USER_ID}", checkout], check=True)
        commit = "git -c user.name=test -c user.email=test@example.org commit -qm test"
        laptop.run(f"mkdir .ssh; cd bisweep; git init -q; git add .; {commit}")
        return laptop

    def start_cloud(self):
        command = [sys.executable, HERE / "cloud.py", SWITCH, self.folder / "ec2.json"]
        cloud = Process(
            ["nsenter", f"--target={self.switch.pid}", "--net", *command], self.folder / "cloud.log"
        )
        self.cloud = cloud
        cloud.until((self.folder / "ec2.json").exists)

    def ec2(self):
        return json.loads((self.folder / "ec2.json").read_text())

    def follow_cloud(self):
        """Give each running instance a machine, and cut the power of the others. Disks are kept."""
        for instance in self.ec2()["instances"] if self.cloud else ():
            name, running = instance["InstanceId"], instance["State"]["Name"] == "running"
            if running and name not in self.machines:
                self.authorise(next((self.folder / "laptop/.ssh").glob("*.pem")))
                Machine(self, name, instance["PrivateIpAddress"])
            elif not running and name in self.machines:
                self.machines.pop(name).process.destroy()

    def authorise(self, private_key):
        (self.shared / "authorized_keys").write_bytes(
            subprocess.check_output(["ssh-keygen", "-yf", private_key])
        )

    def close(self):
        for process in [*(machine.process for machine in self.machines.values()), self.cloud, self.switch]:
            if process:
                process.destroy()


def ip(pid, *commands):
    batch = "\n".join(commands)
    subprocess.run(
        ["nsenter", f"--target={pid}", "--net", "ip", "-batch", "-"], input=batch, text=True, check=True
    )
