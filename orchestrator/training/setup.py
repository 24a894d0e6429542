"""What all jobs of a sweep share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO

import torch

from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.store.checkpoints import Checkpoints
from bisweep.settings import Settings
from bisweep.tasks import Task
from bisweep.tasks.base import Replaying

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Setup:
    """It reaches each worker once, which fills in its own `device` and `crash_log`."""

    task: Task
    #: The class behind each name that a run's `method` may hold.
    kinds: Mapping[str, type[Settings]]
    budget: Budget
    device: torch.device = CPU
    checkpoints: Checkpoints | None = None
    checkpoint_seconds: float = 60.0
    #: How often a run whose curves are not drawn in full is scored, if not as the task has it.
    trial_points: int | None = None
    #: For a learner that takes no step.
    plain_method: Settings | None = None
    #: 1 where a lower criterion is better, and −1 where a higher one is.
    sign: int = 1
    data_checksum: str = ""
    replaying: Replaying | None = None
    stall_seconds: float | None = None
    #: The methods that have stalled in this process.
    stalled: set[str] = field(default_factory=set)
    #: The methods, each with the settings that choose its code, that this process has warmed up.
    warm: set[object] = field(default_factory=set)
    #: Where a worker leaves its last words. Without one, a stall never ends the process.
    crash_log: IO[str] | None = None
