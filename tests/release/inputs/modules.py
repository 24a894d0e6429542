"""A user's tasks of modules: one with BatchNorm, and two whose models are stored as pickles."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from bisweep.tasks import TASKS, ModuleTask, NetworkTask


def clouds(split):
    # Whole numbers, so that the data's checksum is the same on every processor.
    generator = torch.Generator().manual_seed(["train", "val1", "val2", "test"].index(split))
    labels = torch.arange(60) % 3
    points = 2 * torch.eye(3)[labels] + torch.randint(-8, 9, (60, 3), generator=generator) / 8
    if split == "train":
        labels[:20] = (labels[:20] + 1) % 3
    return points, labels


@TASKS.register("normalised")
@dataclass(frozen=True)
class Normalised(ModuleTask):
    """A weight for each row, and a network with BatchNorm."""

    def modules(self):
        layers = nn.Linear(3, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)
        return nn.ParameterDict({"logits": torch.zeros(60)}), nn.Sequential(*layers)

    def dataset(self, split, seed):
        return TensorDataset(*clouds(split), torch.arange(60))

    def inner(self, v, theta, batch):
        points, labels, rows = batch
        return (v["logits"][rows].sigmoid() * F.cross_entropy(theta(points), labels, reduction="none")).mean()

    def outer(self, v, theta, batch):
        return F.cross_entropy(theta(batch[0]), batch[1])

    def metrics(self, v, theta, batch):
        correct = theta(batch[0]).argmax(dim=1) == batch[1]
        return {"loss": self.outer(v, theta, batch), "accuracy": correct.float().mean()}


@TASKS.register("frozen-backbone")
@dataclass(frozen=True)
class FrozenBackbone(Normalised):
    """Its frozen weights outnumber the trained ones, so its model is a recipe without them."""

    def modules(self):
        backbone = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 6)).requires_grad_(False)
        for weights in backbone.parameters():
            weights.copy_(torch.randint(-4, 5, weights.shape) / 8)
        return nn.ParameterDict({"logits": torch.zeros(60)}), nn.Sequential(backbone, nn.Linear(6, 3))


class Branch(nn.Linear):
    def forward(self, points):
        return super().forward(points if points.abs().max() < 100 else points / 100)


@TASKS.register("branching")
@dataclass(frozen=True)
class Branching(NetworkTask):
    """Its network branches on its input, so torch cannot export it."""

    def network(self):
        return Branch(3, 3)

    def split(self, name, seed):
        return clouds(name)
