"""cluster/bisweep.sbatch: with stand-ins for its commands, and on a real Slurm."""

import math
import os
import re
import secrets
import shutil
import signal
import time

import pytest

from bisweep.orchestrator import Results

from .machines import PROJECT, USER_ID, Machine
from .processes import Process
from .sweeps import HERE, TASK, assert_same_verdict, shared_comparison

SCRIPT = PROJECT / "cluster/bisweep.sbatch"
STAND_INS = {
    "scontrol": 'echo "scontrol $*"',
    "ray": 'echo "$*"; case "$*" in *"${REFUSED-?}"*) echo "Ray refuses" && exit 1 ;; esac; exec sleep 100',
    "srun": 'while [ "$1" != bash ]; do echo "$1"; shift; done; SLURM_CPUS_ON_NODE=4 exec "$@"',
    "python3": """[ "$2" = 'import grpc' ] && exit ${NO_GRPC-0}
        [ "$1" = -c ] && echo 9 && exit
        [ "$REFUSED" = --head ] || [ "$REFUSED$3" = --address3 ] && exec sleep 100
        case $3 in 1) log=head ;; *) log=others ;; esac
        until grep -qs start "$RAY_TMPDIR/$log.log"; do sleep 0.02; done""",
    "bisweep": """trap 'sleep 0.1; echo saved; exit 130' TERM
        [ "$HANGS" ] && trap 'touch "$HANGS"' TERM
        [ "$SHOWN" ] && printenv "$SHOWN"
        echo "began with [$3] on GPUs [${CUDA_VISIBLE_DEVICES-all}] in $RAY_TMPDIR"
        until [ "$STATUS" ]; do sleep 0.02; done; exit $STATUS""",
}


@pytest.fixture
def job(tmp_path):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    given = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
    return lambda **more: Process([SCRIPT, "sweep", "task", "a b"], tmp_path / "log", env=given | more)


@pytest.mark.parametrize("status", [0, 1, 2])
def test_a_job_that_ends_in_time_keeps_its_status_and_sees_no_gpu_of_others(job, status):
    running = job(STATUS=str(status))
    assert running.wait() == status
    assert running.log.read_text() == "began with [a b] on GPUs [] in /tmp/bisweep-7\n"


@pytest.mark.parametrize(("restarts", "last"), [(0, "scontrol requeue 7"), (20, "Submit it again to go on")])
def test_near_the_time_limit_it_saves_and_is_then_requeued(job, restarts, last):
    running = job(SLURM_RESTART_COUNT=str(restarts), CUDA_VISIBLE_DEVICES="2,3")
    running.until(lambda: "GPUs [2,3]" in running.log.read_text())
    running.send_signal(signal.SIGUSR1)
    running.wait()
    lines = running.log.read_text().splitlines()
    assert lines[1] == "saved" and lines[-1].endswith(last)


def test_a_driver_that_hangs_as_it_stops_is_ended_in_time_for_the_requeue(job, tmp_path):
    stopping = tmp_path / "stopping"  # from then on, the script's waits are only counted
    counted = f'[ -e {stopping} ] || exec /bin/sleep "$1"; echo "$1" >>{tmp_path}/slept-$PPID'
    (tmp_path / "sleep").write_text(f"#!/bin/sh\n{counted}\n")
    (tmp_path / "sleep").chmod(0o755)
    running = job(HANGS=str(stopping))
    running.until(lambda: "began" in running.log.read_text())
    running.send_signal(signal.SIGUSR1)
    assert running.wait(60) == 128 + signal.SIGKILL
    assert running.log.read_text().endswith("scontrol requeue 7\n")
    assert 30 < sum(map(float, (tmp_path / f"slept-{running.pid}").read_text().split())) < 90


@pytest.mark.parametrize(("given", "seen"), [({}, "1"), ({"HF_HUB_OFFLINE": "0"}, "0")])
def test_the_hub_is_not_asked_unless_the_user_says_so(job, given, seen):
    running = job(STATUS="0", SHOWN="HF_HUB_OFFLINE", **given)
    assert running.wait() == 0 and running.log.read_text().splitlines()[0] == seen


@pytest.fixture
def three_nodes(job, tmp_path):
    """Runs a job to its end, and gives it with the flags of Ray's head and those of the other nodes."""

    def run(**given):
        allotted = {"SLURM_JOB_NUM_NODES": "3", "SLURM_CPUS_ON_NODE": "8", "SLURMD_NODENAME": "first"}
        ended = job(STATUS="1", RAY_TMPDIR=str(tmp_path / "logs"), **allotted, **given)
        ended.wait(60)
        with pytest.raises(ProcessLookupError):
            os.killpg(ended.pid, 0)
        logs = (tmp_path / f"logs/{name}.log" for name in ("head", "others"))
        return ended, *(set(log.read_text().split()) for log in logs if log.exists())

    return run


@pytest.mark.parametrize(
    ("allotted", "gibibytes"),
    [
        ({"SLURM_MEM_PER_CPU": "1024"}, (8, 4)),
        ({"SLURM_MEM_PER_NODE": "65536"}, (64, 64)),
        ({"SLURM_MEM_PER_GPU": "5120", "SLURM_GPUS_ON_NODE": "2"}, (10, 10)),
    ],
)
def test_on_several_nodes_ray_gets_what_was_allotted_and_ends_with_the_job(three_nodes, allotted, gibibytes):
    ended, head, others = three_nodes(**allotted)
    assert ended.returncode == 1
    assert {"--num-cpus=8", f"--memory={gibibytes[0] * 2**30}", "--ray-client-server-port=9"} <= head
    assert {"--num-cpus=4", f"--memory={gibibytes[1] * 2**30}"} <= others
    assert {"--nodes=2", "--exclude=first", "--address=9:9"} <= others


def test_a_ray_without_its_client_is_given_no_port_for_it(three_nodes):
    ended, *_ = three_nodes(NO_GRPC="1", REFUSED="--ray-client-server-port")
    assert "began" in ended.log.read_text()


@pytest.mark.parametrize("flag", ["--head", "--address"])
def test_a_ray_that_dies_at_its_start_ends_the_job_at_once(three_nodes, flag):
    ended, *_ = three_nodes(REFUSED=flag)
    assert ended.returncode == 2 and "Ray refuses" in ended.log.read_text()


def test_the_script_leaves_cores_and_memory_to_its_caller():
    """sbatch refuses --mem beside a line with --mem-per-cpu, and --cpus-per-gpu beside --cpus-per-task."""
    assert not re.search("^#SBATCH --(mem|cpus)", SCRIPT.read_text(), re.MULTILINE)


@pytest.fixture
def slurm(network):
    """Runs a script on the login node of a cluster of two, whose network leads nowhere else."""
    if not all(map(shutil.which, ("/usr/sbin/slurmctld", "/usr/sbin/slurmd", "/usr/sbin/munged", "sbatch"))):
        pytest.skip("Slurm is not installed: slurmctld, slurmd, slurm-client and munge")
    shared = network.shared
    network.offer("bisweep")
    shutil.copy(HERE / "slurm.conf", shared)
    (shared / "munge.key").write_bytes(secrets.token_bytes(128))
    (shared / "munge.key").chmod(0o600)
    os.chown(shared / "munge.key", USER_ID, USER_ID)
    files = "--socket=/tmp/munge --pid-file=/tmp/munge.pid --log-file=/tmp/munge.log --seed-file=/tmp/seed"
    settings = "export SLURM_CONF=/run/shared/slurm.conf"
    daemon = f"{settings}; /usr/sbin/munged --force --key-file=/run/shared/munge.key {files}; exec /usr/sbin"

    login = network.laptop()
    install = "python3 -m venv .venv && .venv/bin/pip install ."  # the README's
    login.run(f"cp -a bisweep /run/shared/; cd /run/shared/bisweep; {install}; ! python3 -c 'import grpc'")
    login.start(f"{daemon}/slurmctld -D")
    for number in (1, 2):
        Machine(network, f"node{number}", f"172.31.0.{number}").start(f"{daemon}/slurmd -D")
    settings += "; . /run/shared/bisweep/.venv/bin/activate"
    login.run(f'{settings}; until [ "$(sinfo -h -o %D,%t)" = 2,idle ]; do sleep 1; done')
    return lambda script: login.run(f"{settings}; cd /run/shared; {script}")


@pytest.mark.endurance
@pytest.mark.parametrize(
    ("nodes", "memory"), [(1, "--mem-per-cpu=8G"), (2, "--mem=8G")], ids=["one node", "two nodes"]
)
def test_a_job_that_is_cut_off_and_requeued_gives_the_same_verdict(network, slurm, unbroken, nodes, memory):
    sweep, environment, arguments = shared_comparison(network)
    script = f"/run/shared/bisweep/cluster/bisweep.sbatch compare {arguments} --out out --json"
    sweep.hold_at(-1)
    job = slurm(
        f"cd job; export {environment} BISWEEP_DATA=$PWD/data; bisweep fetch cleaning-digits &>fetched; "
        f"sbatch --parsable --nodes={nodes} --cpus-per-task=1 {memory} --output=log {script}"
    ).strip()

    def until(condition):
        while not condition():
            assert slurm(f"squeue -h -j {job}"), (sweep.folder / "log").read_text()
            time.sleep(1)

    def cores_in_use():
        return [slurm_workers(network.machines[f"node{number}"]) for number in (1, 2)]

    until(lambda: sum(cores_in_use()) >= nodes)
    sweep.hold_at(halfway := len(unbroken.steps()) // 2)
    until(lambda: len(sweep.steps()) >= halfway)
    assert max(cores_in_use()) == 1  # of each node's 16
    minutes = int(slurm(f"squeue -h -j {job} -o %M").split(":")[0]) + 2
    slurm(f"scontrol update job={job} TimeLimit={minutes}")
    until(lambda: "Restarts=1" in slurm(f"scontrol show job {job}"))
    slurm(f"scontrol update job={job} TimeLimit=60")
    sweep.hold_at(math.inf)
    slurm(f"while squeue -h | grep -q .; do sleep 1; done; scontrol show job {job} | grep COMPLETED")

    log = (sweep.folder / "log").read_text()
    assert "the job is requeued" in log and "Resuming" in log and "Traceback" not in log
    assert_same_verdict(sweep.out, unbroken)
    assert set(sweep.repeats()) <= {1}
    assert len({run.provenance["node"] for run in Results(sweep.out / TASK).runs}) >= nodes
    for number in (1, 2):
        network.machines[f"node{number}"].run("timeout 90 sh -c 'while pgrep -f ra[y]/; do sleep 1; done'")


def slurm_workers(machine):
    return int(machine.run("pgrep -cf 'ray::.*Trainabl[e]' || true"))
