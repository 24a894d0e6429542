"""Sweeps on several Ray nodes, while things die."""

import math
import random
import time

import pytest

from .processes import namespaces
from .sweeps import (
    COMPARISON,
    TPE_WITH_PRUNING,
    assert_same_result,
    assert_same_verdict,
    assert_tracked_once,
    grid,
)

pytestmark = pytest.mark.endurance

#: Steps that a sweep may take past the moment of a blow, so that the blow finds it in full flight.
SLACK = 3


def kill_worker(sweep, cluster, draw):
    def latest_worker():
        alive = {process.pid: process for node in cluster.nodes for process in node.family()}
        return next((alive[step["pid"]] for step in reversed(sweep.steps()) if step["pid"] in alive), None)

    sweep.driver.until(latest_worker).kill()


def kill_node(sweep, cluster, draw):
    pid = sweep.steps()[-1]["pid"]
    busy = [node for node in cluster.nodes if pid in {process.pid for process in node.family()}]
    node = draw.choice(busy or cluster.nodes)
    cluster.nodes.remove(node)
    node.destroy()
    cluster.add_node()


def kill_driver(sweep, cluster, draw):
    sweep.driver.kill()
    sweep.driver.wait()
    sweep.start(PRETEND_GPUS="1")


def strike(sweep, cluster, blows, steps):
    """Start the sweep, which has about so many steps, and kill workers, nodes and its driver as it goes."""
    draw = random.Random(blows)
    kills = [(kill_worker, kill_node, kill_driver)[index % 3] for index in range(blows)]
    draw.shuffle(kills)
    # One moment in each stretch, from the first round to the final runs.
    stretch = (steps - 2 * SLACK) // blows
    moments = [index * stretch + draw.randint(1, stretch) for index in range(blows)]
    sweep.hold_at(0)
    sweep.start(PRETEND_GPUS="1")
    for kill, moment in zip(kills, moments, strict=True):
        sweep.reach(max(moment, len(sweep.steps()) + 1), SLACK)
        time.sleep(draw.uniform(0, 0.05))
        kill(sweep, cluster, draw)


def test_sigkills_leave_a_comparison_its_verdict(make_sweep, cluster, s3, unbroken):
    sweep = make_sweep(*COMPARISON, "--address", cluster.address, "--storage", s3.storage, command="compare")
    strike(sweep, cluster, 9, len(unbroken.steps()))
    sweep.hold_at(math.inf)
    sweep.finish()
    assert_same_verdict(sweep.out, unbroken)
    assert ".pt<" not in s3.listing()


@pytest.mark.parametrize("blows", [3, 20])
def test_sigkills_change_nothing(make_sweep, cluster, s3, undisturbed, blows):
    place = ["--address", cluster.address, "--storage", s3.storage, "--checkpoint-seconds", 0]
    sweep = make_sweep(*TPE_WITH_PRUNING, *place)
    strike(sweep, cluster, blows, len(undisturbed.steps()))
    assert ".pt<" in s3.listing() and not list(sweep.out.rglob("*.pt"))
    sweep.hold_at(math.inf)
    sweep.finish()

    assert_same_result(sweep, undisturbed)
    # With a checkpoint after each step, only the step under way can be taken twice.
    assert set(sweep.repeats()) <= {1}
    assert ".pt<" not in s3.listing()
    tags = [run.data.tags for run in sweep.tracked()]
    assert len({own["bisweep.node"] for own in tags}) > 1
    assert {own["bisweep.gpu_share"] for own in tags} == {"1"}  # a node's one core could not share its GPU


@pytest.mark.parametrize(
    ("poison", "reason"),
    [
        (1, "its worker died 4 times, as when memory runs out or the code calls os._exit"),
        (2, "RuntimeError: CUDA error: device-side assert triggered"),
    ],
)
def test_a_run_that_ruins_its_worker_fails_alone(make_sweep, cluster, poison, reason):
    # The first value is the one with which the driver tries the method out.
    arguments = [*grid(poison=f"0,{poison}"), "--workers", 1, "--device", "cpu"]
    sweep = make_sweep(*arguments, "--address", cluster.address)
    summary = sweep.start().finish(expect=1)

    assert len(sweep.steps()[0]["runs"]) == 2
    ends = sorted((trial["settings"]["poison"], trial["status"]) for trial in summary["trials"])
    assert ends == [(0, "finished"), (poison, "failed")]
    assert [failure["stop_reason"] for failure in summary["failures"]] == [reason]
    assert_tracked_once(sweep)


def test_the_wrong_token_is_refused(make_sweep, cluster):
    sweep = make_sweep(*TPE_WITH_PRUNING, "--address", cluster.address)
    sweep.start(RAY_AUTH_TOKEN="0" * 64).finish(expect=2)
    assert "token" in sweep.errors()
    assert not sweep.steps()


def test_storage_that_a_node_does_not_share_is_named(make_sweep, cluster, tmp_path):
    own_disk = [*namespaces("--mount"), "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', tmp_path]
    cluster.add_node(*own_disk, cores=2)  # the only node that fits --threads 2
    try:
        sweep = make_sweep(*TPE_WITH_PRUNING, "--address", cluster.address, "--storage", tmp_path)
        sweep.arguments += ["--threads", 2]
        sweep.start().finish(expect=1)
    finally:
        cluster.nodes.pop().destroy()
    assert f"this node does not see {tmp_path}" in sweep.errors() and not sweep.steps()
