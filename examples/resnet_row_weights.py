"""bisweep run resnet-row-weights sama --steps 50 --plugin examples/resnet_row_weights.py"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset
from torchvision.models import resnet18
from torchvision.transforms import RandomCrop, Resize

from bisweep.tasks import TASKS, ModuleTask

SPLITS = {"train": slice(800), "val1": slice(800, 1100), "val2": slice(1100, 1400), "test": slice(1400, None)}


@TASKS.register("resnet-row-weights")
@dataclass(frozen=True)
class RowWeights(ModuleTask):
    """Learn a weight for each of ResNet-18's training images, a third of which have a random label."""

    shared_defaults: ClassVar = {"inner_lr": 0.05, "theta_lr": 0.05, "outer_lr": 0.3, "batch_size": 32}

    def modules(self) -> tuple[nn.Module, nn.Module]:
        return nn.ParameterDict({"weights": torch.full((800,), 0.5)}), resnet18(num_classes=10)

    def dataset(self, split: str, seed: int) -> Dataset:
        pixels, labels = (torch.tensor(part[SPLITS[split]]) for part in load_digits(return_X_y=True))
        images = Resize(32)(pixels.float().view(-1, 1, 8, 8) / 16).expand(-1, 3, -1, -1)
        if split == "train":
            labels[::3] = torch.randint_like(labels[::3], 10)
        return TensorDataset(images, labels, torch.arange(len(labels)))

    def inner(self, v: nn.ParameterDict, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        images, labels, rows = batch
        shifted = RandomCrop(32, padding=2)(images)
        return (v["weights"][rows] * cross_entropy(theta(shifted), labels, reduction="none")).mean()

    def outer(self, v: nn.ParameterDict, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        return cross_entropy(theta(batch[0]), batch[1])

    def metrics(self, v: nn.ParameterDict, theta: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        logits, labels = theta(batch[0]), batch[1]
        return {"loss": cross_entropy(logits, labels), "accuracy": logits.argmax(1).eq(labels).float().mean()}

    def project(self, v: nn.ParameterDict) -> None:
        v["weights"].clamp_(0, 1)
