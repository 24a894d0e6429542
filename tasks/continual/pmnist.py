"""Permuted MNIST: every task is the ten digits, with the pixels in an order of its own."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from bisweep.methods import Settings, setting
from bisweep.methods.core.randomness import generator_for
from bisweep.tasks.base import TASKS, Inputs
from bisweep.tasks.cache import checksum
from bisweep.tasks.cleaning.sources import IdxSet
from bisweep.tasks.continual.learner import StreamLearner
from bisweep.tasks.continual.mlp import Mlp, NonzeroPixels
from bisweep.tasks.continual.task import ContinualTask, Images, ctn_defaults

_MNIST = IdxSet("MNIST")
_PIXELS = 28 * 28


@TASKS.register("continual-pmnist")
@dataclass(frozen=True)
class PermutedMnist(ContinualTask):
    """Online continual learning of MNIST under 20 permutations of its pixels."""

    shared_defaults = ctn_defaults(inner_lr=0.03, outer_lr=0.1)

    tasks: int = setting(20, "reported tasks", at_least=1, at_most=100)
    validation_tasks: int = setting(3, "tasks on which settings are chosen", at_least=1, at_most=100)
    rows: int = setting(1000, "training rows of each task", at_least=2, at_most=50_000)
    scoring_rows: int = setting(10_000, "rows on which each task is scored", at_least=1, at_most=10_000)
    width: int = setting(256, "units of each hidden layer", at_least=1, at_most=4096)

    def prepare(self) -> str:
        _MNIST.check_sizes()
        return checksum(*self.digits(test=False))

    def inputs(self, test: bool) -> Inputs:
        return {"the rows of test": checksum(*self.digits(test=True))} if test else {}

    def fetch(self) -> list[Path]:
        return _MNIST.fetch()

    def digits(self, test: bool) -> Images:
        split = _MNIST.load(test)
        return split.features, split.labels

    def network(self, tasks: int, controlled: bool) -> Mlp:
        return Mlp(_PIXELS, 10, self.width, tasks, embedding=16 if controlled else None)

    def pixel_order(self, seed: int, final: bool, task: int) -> Tensor:
        return torch.randperm(_PIXELS, generator=generator_for("pixels", seed, final, task))

    def training_images(self, seed: int, final: bool, task: int) -> Images:
        pixels, labels = self.digits(test=False)
        pool = _split(len(labels), seed)[0]
        order = torch.randperm(len(pool), generator=generator_for("rows", seed, final, task))
        chosen = pool[order[: self.rows]]
        return pixels[chosen][:, self.pixel_order(seed, final, task)], labels[chosen]

    def scoring_images(self, seed: int, final: bool) -> Images:
        """The images on which every task is scored, not yet permuted."""
        pixels, labels = self.digits(test=final)
        chosen = slice(self.scoring_rows) if final else _split(len(labels), seed)[1][: self.scoring_rows]
        return pixels[chosen], labels[chosen]

    def correct(self, learner: StreamLearner, task: int) -> Tensor:
        pack, network = learner.pack, cast(Mlp, learner.network)
        parts, labels = _sparse_scoring_rows(self, pack.seed, pack.final, pack.device)
        order = self.pixel_order(pack.seed, pack.final, task)
        return network.sparse_logits(learner.v, learner.theta, parts, order, task).argmax(dim=1) == labels

    def memory(self, method: Settings, rows: int) -> int:
        tasks = max(self.tasks, self.validation_tasks)
        held_rows = self.rows * (tasks if method.name == "offline" else 1) + tasks * self.memory_rows
        copies_of_theta = 30 + 2 * tasks * (method.name == "gem")
        entries = 2 * held_rows * _PIXELS + copies_of_theta * self.width * (_PIXELS + self.width)
        return 100 * 2**20 + 4 * entries


@lru_cache(maxsize=1)
def _sparse_scoring_rows(
    task: PermutedMnist, seed: int, final: bool, device: torch.device
) -> tuple[list[NonzeroPixels], Tensor]:
    pixels, labels = task.scoring_images(seed, final)
    # Parts small enough for their activations to stay in the processor's cache.
    return [NonzeroPixels.of(part.to(device) / 255) for part in pixels.split(250)], labels.to(device)


def _split(rows: int, seed: int) -> tuple[Tensor, Tensor]:
    """The training rows that tasks draw from, and the sixth that is held out to score validation tasks."""
    order = torch.randperm(rows, generator=generator_for("held out", seed))
    return order[rows // 6 :], order[: rows // 6]
