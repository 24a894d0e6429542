"""A sweep that starts its own Ray."""

import ipaddress
import math
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from .processes import Process, namespaces, still_running
from .sweeps import TPE_WITH_PRUNING, assert_same_result


def is_loopback(host):
    address = ipaddress.ip_address(host.strip("[]"))
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def entering(process, prefix):
    """The command prefix that joins the namespaces which `prefix` gave to `process`."""
    user = ["--user", "--preserve-credentials"] if "--map-root-user" in prefix else []
    return ["nsenter", f"--target={process.pid}", *user, prefix[-1]]


def test_the_search_that_is_disturbed_elsewhere_has_rounds_and_pruning(undisturbed):
    statuses = [trial["status"] for trial in undisturbed.printed()["trials"]]
    assert len(statuses) == 20 and set(statuses) == {"finished", "pruned"}
    assert not undisturbed.repeats()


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


@pytest.mark.parametrize("blow", ["ctrl-c", pytest.param("sigkill", marks=pytest.mark.endurance)])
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


@pytest.mark.slow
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
        assert str(sweep.out) in cause and "Run the same command again" in advice

        (disk / "filler").unlink()
        sweep.start(*entering(holder, prefix)).finish()
        shutil.copytree(disk, sweep.out, dirs_exist_ok=True)
    finally:
        holder.destroy()
    assert_same_result(sweep, undisturbed)
    assert set(sweep.repeats()) <= {1}
