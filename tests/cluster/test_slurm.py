"""cluster/bisweep.sbatch: with stand-ins for its commands, and on a real Slurm."""

import math
import os
import secrets
import shlex
import shutil
import signal
import time

import pytest

from bisweep.orchestrator import Results

from .machines import PROJECT, USER_ID, Machine
from .processes import Process
from .sweeps import HERE, TPE_WITH_PRUNING, Sweep, assert_same_result

SCRIPT = PROJECT / "cluster/bisweep.sbatch"
STAND_INS = {
    "scontrol": 'echo "scontrol $*"',
    "ray": 'echo "$*"; exec sleep 100',
    "srun": 'echo "$*"; exec sleep 100',
    "python3": """[ "$1" = -c ] && echo 9 && exit
        case $3 in 1) log=head ;; *) log=others ;; esac
        until [ -s "$RAY_TMPDIR/$log.log" ]; do sleep 0.02; done""",
    "bisweep": """trap 'sleep 0.1; echo saved; exit 130' TERM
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


def test_on_several_nodes_ray_gets_what_was_allotted_and_ends_with_the_job(job, tmp_path):
    allotted = {"JOB_NUM_NODES": "3", "CPUS_PER_TASK": "8", "MEM_PER_CPU": "1024"}
    given = {f"SLURM_{name}": value for name, value in allotted.items()}
    running = job(STATUS="1", SLURMD_NODENAME="first", RAY_TMPDIR=str(tmp_path / "logs"), **given)
    assert running.wait(60) == 1
    head, others = ((tmp_path / f"logs/{name}.log").read_text().split() for name in ("head", "others"))
    assert {"--num-cpus=8", f"--memory={8 * 2**30}"} <= set(head) & set(others)
    assert {"--nodes=2", "--exclude=first", "--address=9:9"} <= set(others)
    with pytest.raises(ProcessLookupError):
        os.killpg(running.pid, 0)


@pytest.fixture
def slurm(network):
    """Runs a script on the login node of a cluster of two, whose network leads nowhere else."""
    if not all(map(shutil.which, ("/usr/sbin/slurmctld", "/usr/sbin/slurmd", "/usr/sbin/munged", "sbatch"))):
        pytest.skip("Slurm is not installed: slurmctld, slurmd, slurm-client and munge")
    shared = network.shared
    shutil.copy(HERE / "slurm.conf", shared)
    (shared / "munge.key").write_bytes(secrets.token_bytes(128))
    (shared / "munge.key").chmod(0o600)
    os.chown(shared / "munge.key", USER_ID, USER_ID)
    files = "--socket=/tmp/munge --pid-file=/tmp/munge.pid --log-file=/tmp/munge.log --seed-file=/tmp/seed"
    settings = "export SLURM_CONF=/run/shared/slurm.conf"
    daemon = f"{settings}; /usr/sbin/munged --force --key-file=/run/shared/munge.key {files}; exec /usr/sbin"

    login = network.laptop()
    login.run("cp -a bisweep /run/shared/; mkdir /run/shared/bin")
    (shared / "bin/bisweep").write_text('#!/bin/sh\nexec python3 -m bisweep "$@"\n')
    (shared / "bin/bisweep").chmod(0o755)
    login.start(f"{daemon}/slurmctld -D")
    for number in (1, 2):
        Machine(network, f"node{number}", f"172.31.0.{number}").start(f"{daemon}/slurmd -D")
    settings += " PATH=/run/shared/bin:$PATH PYTHONPATH=/run/shared/bisweep/src:$PYTHONPATH"
    login.run(f'{settings}; until [ "$(sinfo -h -o %D,%t)" = 2,idle ]; do sleep 1; done')
    return lambda script: login.run(f"{settings}; cd /run/shared; {script}")


@pytest.mark.endurance
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_job_that_is_cut_off_and_requeued_gives_the_same_winners(network, slurm, undisturbed, nodes):
    slurm("mkdir job; touch job/steps")
    sweep = Sweep(network.shared / "job")
    for name in ("plugin.py", "space.toml"):
        shutil.copy(HERE / name, sweep.folder)
    flags = [str(each).replace(f"{HERE}/", "") for each in TPE_WITH_PRUNING]
    flags += ["--plugin", "plugin.py", "--out", "out", "--json", "--checkpoint-seconds", "0"]
    sweep.hold_at(-1)
    job = slurm(
        f"cd job; TRACE=$PWD BISWEEP_DATA=$PWD/data sbatch --parsable --nodes={nodes} --cpus-per-task=1 "
        f"--output=log ../bisweep/cluster/bisweep.sbatch sweep {shlex.join(flags)}"
    ).strip()

    def until(condition):
        while not condition():
            assert slurm(f"squeue -h -j {job}"), (sweep.folder / "log").read_text()
            time.sleep(1)

    def cores_in_use():
        return [slurm_workers(network.machines[f"node{number}"]) for number in (1, 2)]

    until(lambda: sum(cores_in_use()) >= nodes)
    sweep.hold_at(40)
    until(lambda: len(sweep.steps()) >= 40)
    assert max(cores_in_use()) == 1  # of each node's 16
    minutes = int(slurm(f"squeue -h -j {job} -o %M").split(":")[0]) + 2
    slurm(f"scontrol update job={job} TimeLimit={minutes}")
    until(lambda: "Restarts=1" in slurm(f"scontrol show job {job}"))
    slurm(f"scontrol update job={job} TimeLimit=60")
    sweep.hold_at(math.inf)
    slurm(f"while squeue -h | grep -q .; do sleep 1; done; scontrol show job {job} | grep COMPLETED")

    log = (sweep.folder / "log").read_text()
    assert "the job is requeued" in log and "Resuming" in log and "Traceback" not in log
    (sweep.folder / "stdout").write_text(next(line for line in log.splitlines() if line.startswith("{")))
    assert_same_result(sweep, undisturbed)
    assert set(sweep.repeats()) <= {1}
    assert len({run.provenance["node"] for run in Results(sweep.out).runs}) >= nodes
    for number in (1, 2):
        network.machines[f"node{number}"].run("timeout 90 sh -c 'while pgrep -f ra[y]/; do sleep 1; done'")


def slurm_workers(machine):
    return int(machine.run("pgrep -cf 'ray::.*Trainabl[e]' || true"))
