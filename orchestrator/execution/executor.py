"""What a sweep asks of whatever runs its jobs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from bisweep.errors import UsageError
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.training.devices import usable_cores
from bisweep.orchestrator.training.packing import Placement
from bisweep.orchestrator.training.setup import Setup
from bisweep.tasks import Task

#: Starts some work in the background, and returns a function that waits until it is under way.
Background = Callable[[], Callable[[], object]]
#: Each worker is a process with its own copy of torch, so more than this for each core only use up memory.
MOST_WORKERS_PER_CORE = 4


class Executor(ABC):
    """A sweep calls `check` before it writes anything. If it has work to do, it then enters `started`, asks
    for the `placement` by which to cut its packs, and calls `run`."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def check(self) -> None:
        """Refuse what this machine cannot give."""
        options, cores = self.options, usable_cores()
        # A worker tries the GPU later: doing so here would hold some of its memory for the whole sweep.
        if options.device == "cuda" and not torch.cuda.is_available():
            raise UsageError("--device cuda: torch finds no CUDA device on this machine")
        if options.gpus:
            raise UsageError("--gpus is for a cluster; on one machine, choose GPUs with CUDA_VISIBLE_DEVICES")
        if options.threads > cores:
            raise UsageError(f"--threads is {options.threads}, but this machine has {cores} cores for it")
        if (options.workers or 1) > (most := MOST_WORKERS_PER_CORE * cores // options.threads):
            raise UsageError(
                f"--workers is {options.workers}, but this machine's {cores} cores allow at most {most}"
            )

    def reserved(self) -> AbstractContextManager[object]:
        """Hold on to whatever may turn out not to be there, before a folder is made for it."""
        return nullcontext()

    def started(self, tracking: Background) -> AbstractContextManager[object]:
        """Have workers ready. `tracking` is started if it can go on beside them."""
        return nullcontext()

    @abstractmethod
    def placement(self, task: Task) -> Placement:
        """The devices that are to be kept busy."""

    @abstractmethod
    def run(self, queue: JobQueue, setup: Setup, show_output: Callable[[str], None]) -> None:
        """Take jobs from the queue and report on them, until it is finished."""
