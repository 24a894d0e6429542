"""What a process builds once for a task, and shares among its learners: the modules and the data sets."""

from collections.abc import Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, fields
from functools import cached_property, partial

import torch
from torch import Tensor

from bisweep.errors import ObjectiveError
from bisweep.methods.core.roots import needs_safe_roots
from bisweep.tasks.modules.batches import Reader
from bisweep.tasks.modules.calls import seeded
from bisweep.tasks.modules.graph import Loss
from bisweep.tasks.modules.kernels import uncompiled
from bisweep.tasks.modules.members import Members
from bisweep.tasks.modules.memory import Activations
from bisweep.tasks.modules.parameters import Networks
from bisweep.tasks.modules.passes import Passes

#: About how many rows a batch has when it only serves to try something out.
PROBE_ROWS = 8


@dataclass
class MetricFacts:
    """What scoring has found out about a task's `metrics`."""

    activations: Activations | None = None
    needs_autograd: bool = False
    #: Whether chunks have been seen to change a metric.
    needs_whole: bool = False
    #: The metrics that chunks have been seen not to change.
    plain: set[str] = field(default_factory=set)


class ModuleCache:
    """A task's modules and data for one seed, on a device. Each part is made when first needed."""

    def __init__(self, task: Members, seed: int, device: torch.device) -> None:
        self.task, self.seed, self.device = task, seed, device
        self.reader = Reader(task, seed, device)
        self.metrics = MetricFacts()

    @cached_property
    def networks(self) -> Networks:
        networks = Networks(self.task, self.seed, self.device)
        train = partial(self.probe, Loss(self.task, "inner", networks, self.reader))
        # A loss may fail on so few rows. Unless there are buffers to learn of, the real pass will tell.
        with nullcontext() if list(networks.both.buffers()) else suppress(ObjectiveError):
            networks.find_what_moves(train, self.task.training_mode)
        return networks

    @cached_property
    def passes(self) -> dict[str, Passes]:
        """How the losses `outer` and `inner` are computed, by name."""
        losses = [Loss(self.task, member, self.networks, self.reader) for member in ("outer", "inner")]
        for loss in losses:
            loss.needs_safe_roots = needs_safe_roots(partial(self._probe_scaled, loss), of_abs=True)
        return {loss.member: Passes(loss) for loss in losses}

    def probe(self, loss: Loss) -> Tensor:
        """The loss of what the modules hold now, on a few rows."""
        batch, _ = self.reader.first(loss.split, min(PROBE_ROWS, max(self.task.chunk_rows, 3)))
        with seeded(0, self.device), self.task.autocast(self.device), torch.enable_grad(), uncompiled():
            return loss.on_features(loss.features(batch))[0]

    def probe_at(self, loss: Loss, v: Tensor, theta: Tensor) -> Tensor:
        """The loss of one configuration's v and θ, on a few rows."""
        networks = self.networks
        with networks.holding(networks.unflatten(v, theta), networks.moving.tensors, self.task.training_mode):
            return self.probe(loss)

    def buffers(self, configs: int) -> list[Tensor]:
        """A new pack's moving buffers."""
        return [torch.stack([buffer.detach()] * configs) for buffer in self.networks.moving.tensors]

    def _probe_scaled(self, loss: Loss, factor: float) -> None:
        self.probe_at(loss, *((factor * start).requires_grad_() for start in self.networks.start()))


_latest: dict[Hashable, ModuleCache] = {}


def module_cache(task: Members, seed: int, device: torch.device) -> ModuleCache:
    """The cache for these arguments. Only the latest is kept, since a frozen backbone may fill the device."""
    values = (getattr(task, setting.name) for setting in fields(task))
    key = (type(task), seed, device, *(x if isinstance(x, Hashable) else id(x) for x in values))
    if key not in _latest:
        forget()
        _latest[key] = ModuleCache(task, seed, device)
    return _latest[key]


def forget() -> None:
    """Makes the next learner read its data and build its modules anew."""
    _latest.clear()
