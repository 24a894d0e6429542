"""Cuts runs into packs that suit the devices at hand."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bisweep.methods import Settings
from bisweep.orchestrator.record.trial import Run
from bisweep.orchestrator.training.jobs import Job
from bisweep.tasks import Task

#: Room for the allocator's fragmentation and the CUDA context.
USABLE_MEMORY = 0.8
GPU_SHARES = (0.25, 0.5)
#: A pack is split to occupy idle workers, but not below this share of its best size.
SMALLEST_PACK = 1 / 8


@dataclass(frozen=True)
class Placement:
    #: `cpu` or `cuda`: what the arithmetic runs on.
    device_type: str
    #: How many packs can run at once.
    slots: int
    #: Bytes on one device: a GPU, or one worker's share of its node.
    memory: float
    asks_for_gpus: bool = False


class Packer:
    def __init__(self, task: Task, kinds: Mapping[str, type[Settings]], placement: Placement) -> None:
        self._task = task
        self._kinds = kinds
        self._placement = placement

    def cut(self, job: Job) -> list[Job]:
        """A job for each pack that has runs still due."""
        wanted = {run.key for run in job.due()}
        alike: dict[object, list[Run]] = defaultdict(list)
        for run in job.runs if wanted else ():
            shared = (run.seed, *self._method(run).shared_values().items())
            # A final run trains alone, so that its clock is its own.
            alike[run.key if run.sees_test else shared].append(run)
        packs = [
            [run for run in pack if run.key in wanted] for runs in alike.values() for pack in self._cut(runs)
        ]
        return [Job(pack, job.until, self._gpu_share(pack)) for pack in packs if pack]

    def memory(self, pack: Sequence[Run]) -> int:
        return self._task.memory(self._method(pack[0]), len(pack))

    def _cut(self, runs: list[Run]) -> list[list[Run]]:
        if len(runs) == 1:
            return [runs]
        best = size = max(
            1, min(self._task.pack_size(self._method(runs[0]), self._placement.device_type), 4096)
        )
        while size > 1 and self.memory(runs[:size]) > USABLE_MEMORY * self._placement.memory:
            size = min(size, len(runs)) * 3 // 4
        most = math.ceil(len(runs) / max(1, int(min(best * SMALLEST_PACK, size))))
        slots = self._placement.slots
        # A whole number of packs for each worker, so that none idles while the last one ends.
        count = min(most, slots * math.ceil(len(runs) / size / slots))
        return [runs[index * len(runs) // count : (index + 1) * len(runs) // count] for index in range(count)]

    def _gpu_share(self, pack: Sequence[Run]) -> float:
        if not self._placement.asks_for_gpus:
            return 0.0
        if pack[0].role == "final":  # timed alone
            return 1.0
        needed = self.memory(pack) / (USABLE_MEMORY * self._placement.memory)
        return next((share for share in GPU_SHARES if needed <= share), 1.0)

    def _method(self, run: Run) -> Settings:
        return self._kinds[run.method].create(run.settings)
