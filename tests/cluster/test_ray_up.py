"""The commands of docs/cluster.md, from `ray up` to `ray down`, with Ray's own providers and real SSH."""

import json
import math
import re
import shlex

import pytest
import yaml
from ray.autoscaler._private import util

from bisweep.orchestrator import Results

from .machines import PROJECT, Machine
from .servers import postgres_programs
from .sweeps import TASK, assert_same_verdict, shared_comparison

SWEEP = "toy-coreset --methods darts --plugin ~/bisweep/examples/new_method.py --steps 30 --prune --workers 1"


class User:
    """At the laptop, in the checkout, with my-cluster.yaml."""

    def __init__(self, network):
        self.programs = postgres_programs()
        (extras,) = re.findall(r'--editable "\$\{checkout\}(.*)"', (PROJECT / "cluster/node.sh").read_text())
        network.offer(f"bisweep{extras}")
        self.network, self.laptop = network, network.laptop()
        self.laptop.run("python3 -m venv venv; cd bisweep; ~/venv/bin/pip install -e '.[cluster]'")
        self.checkout = self.laptop.home / "bisweep"

    def run(self, script):
        return self.laptop.run(f". venv/bin/activate; cd bisweep; {script}")

    def on_head(self, script):
        return self.run(f"ray exec my-cluster.yaml {shlex.quote(script)}")

    def sweep(self, name, flags):
        """Its log. The SSH session that starts it is over long before it ends."""
        self.on_head(f"bisweep-node sweep {name} {flags}")
        return self.final_log(name)

    def final_log(self, name):
        log = f"~/sweeps/{name}.log"
        return self.on_head(f'until grep -q "ended with status" {log}; do sleep 1; done; cat {log}; rm {log}')

    def compare(self, unbroken, disturb):
        """Hold the verdict to the unbroken one. Halfway, `disturb` is given the command that started it."""
        trace, environment, arguments = shared_comparison(self.network)
        command = f"{environment} bisweep-node compare both {arguments} --workers 1"
        trace.hold_at(halfway := len(unbroken.steps()) // 2)
        self.on_head(command)
        self.on_head(
            f"until [ $(wc -l </run/shared/job/steps) -ge {halfway} ]; do "
            "grep -B99 'ended with status' ~/sweeps/both.log && exit 1; sleep 1; done"
        )
        disturb(command)
        trace.hold_at(math.inf)
        assert "ended with status 0" in self.final_log("both")
        self.run("ray rsync-down my-cluster.yaml '~/sweeps/' sweeps/")
        assert_same_verdict(self.checkout / "sweeps/both", unbroken)
        return Results(self.checkout / "sweeps/both" / TASK)

    def fetch(self, name):
        self.run("ray rsync-down my-cluster.yaml '~/sweeps/' sweeps/")
        results = Results(self.checkout / "sweeps" / name)
        assert results.complete and results.winners()["darts"].status == "finished"
        assert {run.status for run in results.trials} >= {"finished", "pruned"}
        commit = self.run("git rev-parse HEAD").strip()
        assert {run.provenance["commit"] for run in results.runs} == {commit}
        dumped = self.run(f"{self.programs}/pg_restore --table=tags --file=- sweeps/mlflow.dump")
        assert all(run.key in dumped for run in results.runs)
        return results

    def experiments_through_a_tunnel(self):
        search = "localhost:5000/api/2.0/mlflow/experiments/search?max_results=10"
        self.run(
            "ray exec my-cluster.yaml -p 5000 -p 8265 'until rm ~/seen; do sleep 1; done' & "
            f"until curl -fs '{search}' > ~/experiments; do kill -0 $!; sleep 1; done; "
            """curl -fsS -H "Authorization: Bearer $(ray get-auth-token)" localhost:8265/api/version; """
            "ray exec my-cluster.yaml 'touch ~/seen'; wait $!"
        )
        return [
            entry["name"]
            for entry in json.loads((self.laptop.home / "experiments").read_text())["experiments"]
        ]


def assert_services_are_private(head):
    listening = [line.split()[3] for line in head.run("ss -Hltn").splitlines()]
    services = [address for address in listening if address.endswith((":5000", ":8265", ":5432"))]
    assert sorted(services) == ["127.0.0.1:5000", "127.0.0.1:8265"]
    assert head.run("curl -s -o /dev/null -w '%{http_code}' localhost:8265/api/jobs/") == "401"


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster-lab.yaml"])
def test_ray_finds_the_file_valid(name):
    config = yaml.safe_load((PROJECT / name).read_text())
    util.validate_config(util.prepare_config(config))
    assert config["auth_mode"] == "token"


@pytest.mark.endurance
def test_a_labs_machines(network, unbroken):
    head, worker = Machine(network, "head", "172.31.0.2"), Machine(network, "worker", "172.31.0.3")
    user = User(network)
    text = (user.checkout / "cluster-lab.yaml").read_text()
    blanks = {"HEAD_ADDRESS": "172.31.0.2", "WORKER_ADDRESSES": "172.31.0.3", "SSH_USER": "ubuntu"}
    for blank, value in (blanks | {"SHARED_STORAGE": "/run/shared/storage"}).items():
        text = text.replace(blank, value)
    (user.checkout / "my-cluster.yaml").write_text(text)
    user.run("ssh-keygen -t ed25519 -N '' -f ~/.ssh/bisweep-lab")
    network.authorise(user.laptop.home / ".ssh/bisweep-lab")

    user.run("ray up -y my-cluster.yaml")
    worker.run("until pgrep -x raylet; do sleep 1; done")
    assert_services_are_private(head)

    # In the home folder, where the checkout is a folder named bisweep.
    worker.run(".bisweep/venv/bin/python -c 'from bisweep import __version__; import peft, transformers'")

    def interrupt(command):
        assert "running already" in head.run(f"PATH=~/.bisweep/bin:$PATH; ! {command}")
        head.run(".bisweep/bin/bisweep-node interrupt both")
        assert "ended with status 130" in head.run("cat sweeps/both.log; rm sweeps/both.log")
        user.on_head(command)

    user.compare(unbroken, interrupt)
    assert "ended with status 0" in user.sweep("toy", SWEEP)
    results = user.fetch("toy")
    assert results.spec.experiment in user.experiments_through_a_tunnel()
    assert list((network.shared / "storage/artifacts").rglob("details.json"))

    user.run("bisweep report sweeps/toy")
    assert "darts" in (results.folder / "report/index.html").read_text()

    user.on_head("bisweep-node stop")
    user.run("ray down -y my-cluster.yaml")
    head.run("! pgrep -f 'gcs_serve[r]|postgre[s]|mlflo[w]'")
    worker.run("while pgrep -x raylet; do sleep 1; done")


@pytest.mark.endurance
def test_aws(network, unbroken):
    network.start_cloud()
    user = User(network)
    prepare = "python3 cluster/prepare_aws.py --region us-west-2 --bucket my-sweeps --image ami-12c6146b"
    for source in ("203.0.113.7/32", "198.51.100.0/24"):
        user.run(f"{prepare} --ssh-from {source} > my-cluster.yaml")
    user.run(
        r"sed -i 's/^provider:/&\n  use_internal_ips: true/' my-cluster.yaml"
    )  # there are no public ones

    user.run("ray up -y my-cluster.yaml")
    (instance,) = network.ec2()["instances"]
    assert_services_are_private(network.machines[instance["InstanceId"]])

    # The autoscaler answers --device cuda with a worker, whose GPU is only declared.
    assert "torch finds no CUDA device" in user.sweep("cuda", f"{SWEEP} --device cuda")
    assert "ended with status 0" in user.sweep("toy", SWEEP)
    results = user.fetch("toy")

    def preempt(command):
        spot = [node["InstanceId"] for node in network.ec2()["instances"] if node.get("InstanceLifecycle")]
        user.run(
            f"""python3 -c "import boto3; boto3.client('ec2').terminate_instances(InstanceIds={spot})" """
        )
        network.cloud.until(lambda: network.follow_cloud() or not network.machines.keys() & spot)

    assert len({run.provenance["node"] for run in user.compare(unbroken, preempt).runs}) > 1
    assert "itd" in (user.checkout / "sweeps/both/report/index.html").read_text()
    assert {run.provenance["gpu_share"] for run in results.trials} == {"0"}
    assert_only_ssh_gets_in(network.ec2())

    user.run("ray down -y my-cluster.yaml")
    network.cloud.until(lambda: network.follow_cloud() or list(network.machines) == ["laptop"])
    ends = {(node.get("InstanceLifecycle"), node["State"]["Name"]) for node in network.ec2()["instances"]}
    assert ends == {(None, "stopped"), ("spot", "terminated")}

    user.run("ray up -y my-cluster.yaml")
    assert results.spec.experiment in user.experiments_through_a_tunnel()
    user.on_head("test -e ~/sweeps/toy/result.json")
    assert "/details.json<" in user.run("curl -fs $AWS_ENDPOINT_URL/my-sweeps?prefix=artifacts")


def assert_only_ssh_gets_in(ec2):
    (used,) = {group["GroupId"] for instance in ec2["instances"] for group in instance["SecurityGroups"]}
    (rules,) = (group["IpPermissions"] for group in ec2["groups"] if group["GroupId"] == used)
    outside = {
        (rule.get("FromPort"), rule.get("ToPort"), source["CidrIp"])
        for rule in rules
        for source in rule["IpRanges"]
    }
    assert outside == {(22, 22, "203.0.113.7/32"), (22, 22, "198.51.100.0/24")}
