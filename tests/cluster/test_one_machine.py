"""A sweep that starts its own Ray."""

import ipaddress
import math
import os
import random
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from .processes import Process, namespaces, still_running
from .sweeps import COMPARISON, TPE_WITH_PRUNING, assert_same_result, assert_same_verdict, grid


def is_loopback(host):
    address = ipaddress.ip_address(host.strip("[]"))
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def entering(process, prefix):
    """The command prefix that joins the namespaces which `prefix` gave to `process`."""
    user = ["--user", "--preserve-credentials"] if "--map-root-user" in prefix else []
    return ["nsenter", f"--target={process.pid}", *user, prefix[-1]]


@pytest.mark.slow
def test_the_search_that_is_disturbed_elsewhere_has_rounds_and_pruning(undisturbed):
    statuses = [trial["status"] for trial in undisturbed.printed()["trials"]]
    assert len(statuses) == 20 and set(statuses) == {"finished", "pruned"}
    assert not undisturbed.repeats()


@pytest.mark.slow
def test_it_listens_on_loopback_only(undisturbed):
    assert undisturbed.listeners
    assert all(is_loopback(address.ip) for address in undisturbed.listeners), undisturbed.listeners


@pytest.mark.endurance
def test_it_listens_on_loopback_only_where_there_is_a_route_out(make_sweep):
    prefix = namespaces("--net")
    network = """set -e; ip link set lo up; ip link add name near type veth peer name far
        ip address add 192.0.2.2/24 dev near; ip link set near up; ip link set far up
        ip route add default dev near; exec "$@" """
    sweep = make_sweep(*TPE_WITH_PRUNING, "--workers", 1)
    sweep.hold_at(1)
    sweep.start(*prefix, "sh", "-c", network, "--").reach(1)
    listed = subprocess.check_output([*entering(sweep.driver, prefix), "ss", "-Hltun"], text=True)
    hosts = [line.split()[4].rpartition(":")[0] for line in listed.splitlines()]
    assert hosts and all(host != "*" and is_loopback(host) for host in hosts), listed


@pytest.mark.endurance
@pytest.mark.parametrize("blow", ["ctrl-c", "sigkill"])
def test_ray_ends_with_its_driver_and_the_same_command_goes_on(make_sweep, undisturbed, blow):
    sweep = make_sweep(*TPE_WITH_PRUNING, "--workers", 1, "--checkpoint-seconds", 0)
    sweep.hold_at(25)
    sweep.start().reach(25, slack=3)
    family = sweep.driver.family()
    if blow == "sigkill":
        sweep.driver.kill()
    else:
        os.killpg(sweep.driver.pid, signal.SIGINT)  # as a terminal does, so Ray's processes get it too
        sweep.finish(expect=130)
        assert "Run the same command again to go on" in sweep.errors()
        statuses = {run.info.status for run in sweep.tracked()}
        assert "KILLED" in statuses and "RUNNING" not in statuses
    seconds = 110 if blow == "sigkill" else 60  # two of Ray's agents outlive a killed driver by a minute
    assert not [process.cmdline() for process in still_running(family, seconds)]

    sweep.driver.wait()
    sweep.hold_at(math.inf)
    sweep.start().finish()
    assert_same_result(sweep, undisturbed)
    assert set(sweep.repeats()) <= {1}


@pytest.mark.endurance
def test_a_full_disk_gives_a_clear_error_and_the_sweep_resumes(make_sweep, undisturbed):
    prefix = namespaces("--mount")
    sweep = make_sweep(*TPE_WITH_PRUNING, "--workers", 1, "--checkpoint-seconds", 0)
    sweep.out.mkdir()
    mount = 'mount -t tmpfs -o size=16m tmpfs "$0" && echo mounted && exec sleep infinity'
    holder = Process([*prefix, "sh", "-c", mount, sweep.out], sweep.folder / "mount.log")
    try:
        holder.until(lambda: "mounted" in holder.log.read_text())
        disk = Path(f"/proc/{holder.pid}/root{sweep.out}")
        sweep.hold_at(25)
        sweep.start(*entering(holder, prefix)).reach(25)
        with pytest.raises(OSError, match="No space left"):
            (disk / "filler").write_bytes(bytes(2**24))
        sweep.hold_at(math.inf)
        sweep.finish(expect=1)
        cause, advice = sweep.errors().splitlines()[-2:]
        assert "disk is full" in cause or "No space left" in cause
        assert str(sweep.out) in cause
        assert advice == "What was saved so far is kept. Run the same command again to go on."

        (disk / "filler").unlink()
        sweep.start(*entering(holder, prefix)).finish()
        shutil.copytree(disk, sweep.out, dirs_exist_ok=True)
    finally:
        holder.destroy()
    assert_same_result(sweep, undisturbed)
    assert set(sweep.repeats()) <= {1}


@pytest.mark.endurance
def test_under_taskset_one_worker_trains_a_pack_of_full_size(make_sweep):
    sweep = make_sweep(*grid(eta="0.1,0.2,0.3,0.4,0.5"))
    sweep.start("taskset", "--cpu-list", min(os.sched_getaffinity(0))).finish()
    assert {len(step["runs"]) for step in sweep.steps()} == {5}
    assert len(sweep.workers()) == 1


@pytest.mark.endurance
def test_a_worker_that_is_slow_to_start_gets_its_share_of_short_jobs(make_sweep):
    one_job_each = ",".join(map(str, range(1, 61)))
    settings = [f"inner_steps={one_job_each}", "eta=0.5", "outer_lr=0.05", "momentum=0"]
    arguments = ["traced-late", "--methods", "bome", "--steps", 1, "--seeds", 0, "--workers", 2]
    sweep = make_sweep(*arguments, *(word for setting in settings for word in ("--set", setting)))
    sweep.start().finish()
    jobs = Counter(step["pid"] for step in sweep.steps())
    assert len(jobs) == 2 and min(jobs.values()) > 5


@pytest.mark.slow
def test_a_scratch_folder_too_long_for_rays_sockets_is_named(make_sweep, tmp_path):
    (scratch := tmp_path / ("scratch" * 10)).mkdir()
    sweep = make_sweep(*grid())
    sweep.start(RAY_TMPDIR=str(scratch)).finish(expect=2)
    assert "too long" in sweep.errors() and "Set RAY_TMPDIR" in sweep.errors()


@pytest.mark.endurance
def test_a_comparison_killed_at_random_gives_the_same_verdict(make_sweep, unbroken):
    sweep, kills = make_sweep(*COMPARISON, "--workers", 1, command="compare"), 3
    draw, stretch = random.Random(0), (len(unbroken.steps()) - 5) // kills
    for index in range(kills):
        moment = max(index * stretch + draw.randint(stretch // 2, stretch), len(sweep.steps()) + 1)
        sweep.hold_at(moment)
        sweep.start().reach(moment, slack=3)
        sweep.driver.destroy()
    sweep.hold_at(math.inf)
    sweep.start().finish()
    assert_same_verdict(sweep.out, unbroken)
