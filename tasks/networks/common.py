"""What the network tasks share: their base classes, and the scores of a classifier."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bisweep.methods import Settings
from bisweep.registry import is_built_in
from bisweep.tasks.base import Inputs, Preflight, Task
from bisweep.tasks.cache import checksum
from bisweep.tasks.cleaning.sources import IdxSet
from bisweep.tasks.modules.task import ModuleTask

CLASSES, SIDE = 10, 28


@dataclass(frozen=True)
class BuiltInNetwork(ModuleTask):
    # Scoring a network costs as much as several steps.
    curve_points = 10
    early_points = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "plain_means" not in vars(cls):  # a user's subclass may have other losses
            cls.plain_means = is_built_in(cls)

    def preflight(self, methods: Mapping[str, Settings]) -> Preflight:
        """Tries out a user's subclass. The tests do that for the built-in tasks."""
        return Task.preflight(self, methods)


@dataclass(frozen=True)
class IdxNetwork(BuiltInNetwork):
    """A task on MNIST or Fashion-MNIST. The seed deals the official training rows to three splits."""

    images: ClassVar[str] = "MNIST"

    def labelled(self, split: str, seed: int, **sizes: int) -> tuple[Tensor, Tensor]:
        """Images `[rows, 28, 28]` of bytes, and labels. `sizes` has the rows of each split but test."""
        data = IdxSet(self.images).load(test=split == "test")
        images = data.features.view(-1, SIDE, SIDE)
        if split == "test":
            return images, data.labels
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
        rows = dict(zip(sizes, order[: sum(sizes.values())].split([*sizes.values()]), strict=True))[split]
        return images[rows], data.labels[rows]

    def prepare(self) -> str:
        IdxSet(self.images).check_sizes()
        return super().prepare()

    def inputs(self, test: bool) -> Inputs:
        """Adds all the images that are not test, since other seeds deal other rows of them."""
        if test:
            return super().inputs(test)
        pool = IdxSet(self.images).load(test=False)
        return super().inputs(test) | {"the training images": checksum(pool.features, pool.labels)}

    def fetch(self) -> list[Path]:
        return IdxSet(self.images).fetch()


class Pixels(torch.nn.Module):
    """From `[rows, 28, 28]` in 0 to 255, to one channel in 0 to 1."""

    def forward(self, images: Tensor) -> Tensor:
        # With the channel last in memory, convolutions and pooling on a CPU are about twice as quick.
        return (images / 255).unsqueeze(-1).permute(0, 3, 1, 2)


def classified(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"loss": cross_entropy(logits, labels), "accuracy": logits.argmax(1).eq(labels).float().mean()}
