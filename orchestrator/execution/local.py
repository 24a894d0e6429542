"""Trains in the calling process, one job after another."""

from collections.abc import Callable
from dataclasses import replace

import torch

from bisweep.errors import SweepStopped, UsageError
from bisweep.orchestrator.execution.executor import Executor
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.model.run import Update
from bisweep.orchestrator.training.devices import local_device, threads, usable_cores, usable_memory
from bisweep.orchestrator.training.jobs import CudaContextLost, Job, batched, work
from bisweep.orchestrator.training.packing import Placement
from bisweep.orchestrator.training.provenance import provenance
from bisweep.orchestrator.training.setup import Setup
from bisweep.tasks import Task


class LocalExecutor(Executor):
    def check(self) -> None:
        for name in ("address", "callbacks"):
            if getattr(self.options, name):
                raise UsageError(f"{name} is for Ray, which --executor local does not use")
        super().check()

    def placement(self, task: Task) -> Placement:
        """Ray's placement on this machine, so that both executors cut equal packs, which round alike."""
        options = self.options
        workers = options.workers or max(1, usable_cores() // options.threads)
        if local_device(options.device, task).type == "cuda":
            gpus = min(torch.cuda.device_count(), workers)
            return Placement("cuda", gpus, torch.cuda.mem_get_info()[0], workers, options.gpu_share)
        return Placement("cpu", workers, usable_memory() / workers)

    def run(self, queue: JobQueue, setup: Setup, show_output: Callable[[str], None]) -> None:
        setup = replace(setup, device=torch.device(queue.placement.device_type))
        with threads(self.options.threads):
            while job := queue.take():
                self.run_job(job, queue, setup)

    def run_job(self, job: Job, queue: JobQueue, setup: Setup) -> None:
        updates = [Update(run.key, {"provenance": provenance(setup)}) for run in job.runs]
        try:
            for batch, _ in batched(work(job, setup), setup):
                queue.record(job, updates + batch)
                updates = []
        except CudaContextLost as error:
            reason = error.args[0]["stop_reason"]
            raise SweepStopped(
                f"{reason}. This process can no longer use its GPU; Ray's workers would go on"
            ) from None
        queue.complete(job)
