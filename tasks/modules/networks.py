"""A task's two modules, which all configurations take turns to fill with their own values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from bisweep.errors import UsageError
from bisweep.methods.core.shapes import aligned
from bisweep.tasks.modules.blame import blaming
from bisweep.tasks.modules.flat_module import FlatModule, Slots
from bisweep.tasks.modules.kernels import Kernels
from bisweep.tasks.modules.randomness import seeded

if TYPE_CHECKING:
    from bisweep.tasks.modules.task import ModuleTask


def build(task: "ModuleTask", seed: int) -> tuple[nn.Module, nn.Module]:
    """New modules. The same seed gives the same ones."""
    label = task.label("modules")
    with blaming(label), seeded(seed):
        modules = task.modules()
    parts = modules if isinstance(modules, tuple | list) else [modules]
    if len(parts) != 2 or not all(isinstance(each, nn.Module) for each in parts):
        found = ", ".join(type(each).__name__ for each in parts)
        raise UsageError(
            f"{label} must return two modules, v and theta, not ({found}). "
            "A bare tensor can go in a torch.nn.ParameterDict."
        )
    return modules[0], modules[1]


class Networks:
    def __init__(self, task: "ModuleTask", seed: int, device: torch.device) -> None:
        self.modules = v, theta = tuple(each.to(device) for each in build(task, seed))
        self.v = FlatModule(v, f"v's module {type(v).__name__}")
        self.theta = FlatModule(theta, f"theta's module {type(theta).__name__}")
        in_v = set(map(id, self.v.trainable.values()))
        for name, each in self.theta.trainable.items():
            if id(each) in in_v:
                raise UsageError(f"{task.label('modules')} put theta's parameter {name!r} in v too")
        self.trainable = Slots(self.modules, [*self.v.slots.tensors, *self.theta.slots.tensors])
        #: The state's type. Half precision would lose small steps.
        self.dtype = reduce(torch.promote_types, (x.dtype for x in self.trainable.tensors), torch.float32)
        #: The buffers that training changes, of which each configuration has its own.
        self.moving = Slots(self.modules, [])
        self.both = nn.ModuleList(self.modules)
        self.kernels = Kernels(self.both, device)
        self._in_float64 = False

    def start(self) -> tuple[Tensor, Tensor]:
        return self.v.start().to(self.dtype), self.theta.start().to(self.dtype)

    def frozen(self) -> list[Tensor]:
        """The parameters and buffers that all configurations share."""
        own = set(map(id, [*self.trainable.read(), *self.moving.read()]))
        return [each for each in (*self.both.parameters(), *self.both.buffers()) if id(each) not in own]

    def find_moving_buffers(self, train: Callable[[], object]) -> None:
        """Watches one call of `train`. Running statistics count even if that call skips their layer."""
        buffers = Slots(self.modules, list(self.both.buffers()))
        if not buffers.tensors:
            return
        with buffers.filled([each.clone() for each in buffers.tensors]):
            train()
            after = buffers.read()
        running = {
            id(each)
            for layer in self.both.modules()
            if layer.training and getattr(layer, "track_running_stats", False)
            for each in layer.buffers(recurse=False)
        }
        pairs = zip(buffers.tensors, after, strict=True)
        self.moving = Slots(self.modules, [a for a, b in pairs if id(a) in running or _changed(a, b)])

    def unflatten(self, v: Tensor, theta: Tensor) -> list[Tensor]:
        views = [*self.v.parameters(v).values(), *self.theta.parameters(theta).values()]
        pieces = list(map(aligned, views))
        if self._in_float64:
            return pieces
        return [piece.to(like.dtype) for piece, like in zip(pieces, self.trainable.tensors, strict=True)]

    @contextmanager
    def holding(
        self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], training: bool
    ) -> Iterator[None]:
        """The modules move copies of the buffers, which `moving.read` then gives."""
        self.both.train(training)
        with self.trainable.filled(parameters), self.moving.filled([each.clone() for each in buffers]):
            yield

    @contextmanager
    def in_float64(self) -> Iterator[None]:
        frozen = Slots(self.modules, [each for each in self.frozen() if each.is_floating_point()])
        self._in_float64 = True
        try:
            with frozen.filled([each.double() for each in frozen.tensors]):
                yield
        finally:
            self._in_float64 = False


def _changed(before: Tensor, after: Tensor) -> bool:
    # A sparse buffer, such as a graph's adjacency, cannot be compared, and is a constant.
    return before.layout == torch.strided and not torch.equal(before, after)
