"""What a process builds once for a task, and shares among its learners: the modules and the data sets."""

from collections.abc import Hashable
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bisweep.tasks.modules.batches import Reader
from bisweep.tasks.modules.blame import blaming
from bisweep.tasks.modules.graph import Chunk, Loss
from bisweep.tasks.modules.networks import Networks
from bisweep.tasks.modules.randomness import seeded
from bisweep.tasks.modules.stacking import activation_bytes

if TYPE_CHECKING:
    from bisweep.tasks.modules.task import ModuleTask

#: About how many rows a batch has when it only serves to try something out.
PROBE_ROWS = 8


class Workbench:
    def __init__(self, task: "ModuleTask", seed: int, device: torch.device) -> None:
        self.task, self.seed, self.device = task, seed, device
        self.reader = Reader(task, seed, device)

    @cached_property
    def networks(self) -> Networks:
        task, networks = self.task, Networks(self.task, self.seed, self.device)

        def train() -> None:
            batch, (v, theta) = self.probe("train").batch, networks.modules
            label = f"{task.label('inner')}, on a batch of 'train',"
            holding = networks.holding(networks.unflatten(*networks.start()), [], task.training_mode)
            with holding, blaming(label), seeded(0, self.device), task.autocast(self.device):
                task.inner(v, theta, task.features(v, batch))

        networks.find_moving_buffers(train)
        return networks

    @cached_property
    def losses(self) -> dict[str, Loss]:
        return {member: Loss(self.task, member, self.networks) for member in ("outer", "inner")}

    @cached_property
    def bytes_per_row(self) -> float:
        """The activations of g, for one configuration."""
        chunk, start = self.probe("train"), [*self.networks.start(), *self.networks.moving.tensors]
        return activation_bytes(self.losses["inner"], chunk, [each[None] for each in start]) / chunk.rows

    def probe(self, split: str) -> Chunk:
        """A small batch of the caller's own."""
        rows = min(PROBE_ROWS, self.task.chunk_rows)
        batch, size = self.reader.first(split, rows)
        return Chunk(batch, size, key=0)

    def buffers(self, rows: int) -> list[Tensor]:
        """A new pack's moving buffers."""
        return [torch.stack([each.detach()] * rows) for each in self.networks.moving.tensors]


_latest: dict[Hashable, Workbench] = {}


def workbench(task: "ModuleTask", seed: int, device: torch.device) -> Workbench:
    """Only the latest is kept, since a frozen backbone may fill the device."""
    values = (getattr(task, each.name) for each in fields(task))
    key = (type(task), seed, device, *(each if isinstance(each, Hashable) else id(each) for each in values))
    if key not in _latest:
        forget()
        _latest[key] = Workbench(task, seed, device)
    return _latest[key]


def forget() -> None:
    """The next learner reads its data and builds its modules anew."""
    _latest.clear()
