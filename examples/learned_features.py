"""bisweep run learned-features aid_cg --steps 50 --plugin examples/learned_features.py"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset

from bisweep.methods import setting
from bisweep.tasks import TASKS, ModuleTask

SPLITS = {"train": slice(400), "val1": slice(400, 900), "val2": slice(900, 1400), "test": slice(1400, None)}


@TASKS.register("learned-features")
@dataclass(frozen=True)
class LearnedFeatures(ModuleTask):
    """v is a network that turns a digit into features, and θ a linear classifier of them."""

    width: int = setting(32, "the number of features", at_least=1)

    shared_defaults: ClassVar = {"inner_lr": 0.5, "theta_lr": 0.5, "outer_lr": 0.3}

    def modules(self) -> tuple[nn.Module, nn.Module]:
        v = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, self.width), nn.Tanh())
        return v, nn.Linear(self.width, 10)

    def dataset(self, split: str, seed: int) -> Dataset:
        pixels, labels = (torch.tensor(part[SPLITS[split]]) for part in load_digits(return_X_y=True))
        return TensorDataset(pixels.float() / 16, labels)

    def inner(self, v: nn.Module, theta: nn.Linear, batch: list[Tensor]) -> Tensor:
        return self.outer(v, theta, batch) + 0.005 * theta.weight.square().sum()

    def outer(self, v: nn.Module, theta: nn.Linear, batch: list[Tensor]) -> Tensor:
        pixels, labels = batch
        return cross_entropy(theta(v(pixels)), labels)

    def metrics(self, v: nn.Module, theta: nn.Linear, batch: list[Tensor]) -> dict[str, Tensor]:
        logits, labels = theta(v(batch[0])), batch[1]
        return {"loss": cross_entropy(logits, labels), "accuracy": logits.argmax(1).eq(labels).float().mean()}
