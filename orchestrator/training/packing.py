"""Cuts runs into packs that suit the devices at hand."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bisweep.methods import Settings
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.training.jobs import Job
from bisweep.orchestrator.training.references import is_reference
from bisweep.tasks import Task

#: Room for the allocator's fragmentation and the CUDA context.
USABLE_MEMORY = 0.8
GPU_SHARES = (0.25, 0.5)
#: A pack is split to occupy idle cores, but not below this share of its best size.
SMALLEST_PACK = 1 / 8


@dataclass(frozen=True)
class Placement:
    #: `cpu` or `cuda`: what the arithmetic runs on.
    device_type: str
    #: The GPUs, or else the workers, that are to be kept busy.
    slots: int
    #: Bytes on one device: a GPU, or one worker's share of its node.
    memory: float
    #: How many packs the cores allow at once, where that is fewer than shared GPUs could take.
    most_at_once: float = math.inf
    #: The user's choice, in place of `gpu_share`'s.
    fixed_share: float | None = None
    #: Whether exactly `slots` packs can run at once. A cluster may grow, and GPUs may be shared.
    is_fixed: bool = False

    def gpu_share(self, least: float, packs: int) -> float:
        """The share for a pack that needs `least` of a GPU, while `packs` run or wait.

        Ray fills one GPU before it takes the next, so GPUs are shared only if all of them will stay full.
        """
        if not least or self.fixed_share or self.slots == 1:
            return least
        full = min(packs / 2, self.most_at_once) / self.slots
        return next((share for share in GPU_SHARES if share >= least and share * full >= 1), 1.0)


class Packer:
    def __init__(
        self, task: Task, kinds: Mapping[str, type[Settings]], budget: Budget, placement: Placement
    ) -> None:
        self._budget = budget
        self._task = task
        self._kinds = kinds
        self.placement = placement
        self._on_gpus = placement.device_type == "cuda"

    def cut(self, job: Job) -> list[Job]:
        """A job for each pack that has runs still due."""
        wanted = {run.key for run in job.due()}
        alike: dict[object, list[Run]] = defaultdict(list)
        for run in job.runs:
            shared = (run.seed, *self._method(run).shared_values().items())
            alike[run.key if self._trains_alone(run) else shared].append(run)
        slots = math.ceil(self.placement.slots / job.siblings)
        whole = (pack for runs in alike.values() for pack in self._cut(runs, slots))
        packs = ([run for run in pack if run.key in wanted] for pack in whole)
        return [replace(job, runs=pack, gpu_share=self._least_share(pack)) for pack in packs if pack]

    def memory(self, pack: Sequence[Run]) -> int:
        return self._task.memory(self._method(pack[0]), len(pack))

    def _trains_alone(self, run: Run) -> bool:
        """Whether it needs a clock of its own, or is no method's run."""
        return self._budget.is_timed or run.role not in ("search", "confirm")

    def _cut(self, runs: list[Run], slots: int) -> list[list[Run]]:
        if len(runs) == 1:
            return [runs]
        best = size = max(
            1, min(self._task.pack_size(self._method(runs[0]), self.placement.device_type), 4096)
        )
        room = USABLE_MEMORY * self.placement.memory * ((self._on_gpus and self.placement.fixed_share) or 1)
        while size > 1 and self.memory(runs[:size]) > room:
            size = min(size, len(runs)) * 3 // 4
        smallest = 1 if self._on_gpus else max(1, int(min(best * SMALLEST_PACK, size)))
        most = math.ceil(len(runs) / smallest)
        # A whole number of packs for each worker, so that none idles while the last one ends.
        count = min(most, slots * math.ceil(len(runs) / size / slots))
        return [runs[index * len(runs) // count : (index + 1) * len(runs) // count] for index in range(count)]

    def _least_share(self, pack: Sequence[Run]) -> float:
        if not self._on_gpus:
            return 0.0
        if self._budget.is_timed or (pack[0].role == "final" and pack[0].is_showcase):  # timed alone
            return 1.0
        if self.placement.fixed_share:
            return self.placement.fixed_share
        if is_reference(self._kinds[pack[0].method]):  # it retrains in packs of its own
            return 1.0
        needed = self.memory(pack) / (USABLE_MEMORY * self.placement.memory)
        return next((share for share in GPU_SHARES if needed <= share), 1.0)

    def _method(self, run: Run) -> Settings:
        return self._kinds[run.method].create(run.settings)
