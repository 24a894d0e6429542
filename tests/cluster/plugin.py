"""A cheap task and method, given to sweeps as --plugin. No worker can import this file.

Each step is logged to `$TRACE/steps`, and waits while that log has more lines than `$TRACE/limit` says.
"""

import json
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

from bisweep.methods import METHODS, setting
from bisweep.methods.bome import Bome
from bisweep.orchestrator.execution import ray_cluster as cluster
from bisweep.orchestrator.training import jobs
from bisweep.tasks import TASKS, Preflight
from bisweep.tasks.cleaning.images import CleaningDigits, CleaningMnist
from bisweep.tasks.toys.task import Coreset

TRACE = Path(os.environ["TRACE"])
if os.environ.get("PRETEND_GPUS"):  # packs are then placed on the declared GPUs, though they compute on cores
    cluster.probe_gpu = lambda: 24 * 2**30


@METHODS.register("noisy")
@dataclass(frozen=True)
class Noisy(Bome):
    """BOME with noise, so that a resumed run needs its random state as well as its momentum."""

    poison: float = setting(0.0, "1 kills its worker; 2 fails every later step there, as a CUDA assert does")

    def step(self, problem, state):
        if (self.poison == 1).any():
            os.kill(os.getpid(), signal.SIGKILL)
        if (self.poison == 2).any():
            jobs.has_lost_context = lambda device: True
        if jobs.has_lost_context(state.v.device):
            raise RuntimeError("CUDA error: device-side assert triggered")
        noise = torch.randn(state.theta.shape[1], generator=state.generator(), dtype=state.theta.dtype)
        return super().step(problem, state.update(theta=state.theta + 0.001 * noise))


def is_a_worker():
    ray = sys.modules.get("ray")  # it must not be imported before the sweep has set its environment
    return ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()


class Traced:
    def preflight(self, methods):
        return Preflight()  # so that only workers take steps

    def learner(self, pack):
        if is_a_worker():
            (TRACE / f"began-{os.getpid()}").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        learner = super().learner(pack)
        if {"_warm_up", "_peak_memory"} & {frame.name for frame in traceback.extract_stack()}:
            return learner  # its steps are thrown away
        advance = learner.advance
        runs = [f"{row} final={pack.final} seed={pack.seed}" for row in pack.rows]

        def traced_advance():
            while (TRACE / "steps").read_text().count("\n") > float((TRACE / "limit").read_text()):
                time.sleep(0.1)
            with (TRACE / "steps").open("a") as log:
                log.write(json.dumps({"pid": os.getpid(), "step": learner.state.step, "runs": runs}) + "\n")
            advance()

        learner.advance = traced_advance
        return learner


@TASKS.register("traced-toy")
@dataclass(frozen=True)
class TracedToy(Traced, Coreset):
    """toy-coreset, traced."""

    def pack_size(self, method, device_type):
        return 5

    def gains_from_gpu(self):
        return True


@TASKS.register("traced-late")
@dataclass(frozen=True)
class TracedLate(TracedToy):
    """A job takes a moment, and every worker but the first takes many times that to start."""

    def __setstate__(self, state):
        vars(self).update(state)
        if is_a_worker():
            try:
                (TRACE / "first").touch(exist_ok=False)
            except FileExistsError:
                time.sleep(5)

    def learner(self, pack):
        time.sleep(0.3)
        return super().learner(pack)


@TASKS.register("traced-digits")
@dataclass(frozen=True)
class TracedDigits(Traced, CleaningDigits):
    """cleaning-digits, traced: a task with data and models."""

    def pack_size(self, method, device_type):
        return 16

    def gains_from_gpu(self):
        return bool(os.environ.get("PRETEND_GPUS"))


@TASKS.register("traced-mnist")
@dataclass(frozen=True)
class TracedMnist(Traced, CleaningMnist):
    """cleaning-mnist, traced."""

    def pretrain(self, seed, device):
        return torch.zeros(10, 785)
