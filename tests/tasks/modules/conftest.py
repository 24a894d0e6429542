"""Small tasks made of modules. `made(**members)` is one with some members replaced."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from bisweep.tasks import ModuleTask, Pack

ROWS = 24


@dataclass(frozen=True)
class Weighted(ModuleTask):
    """A weight for each row of three classes, in float64 so that results can be held to tight bounds."""

    def network(self):
        return nn.Sequential(nn.Linear(16, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 3))

    def modules(self):
        return nn.ParameterDict({"weights": torch.full((ROWS,), 0.5)}).double(), self.network().double()

    def dataset(self, split, seed):
        generator = torch.Generator().manual_seed(["train", "val1", "val2", "test"].index(split))
        inputs = torch.randn(ROWS, 16, generator=generator, dtype=torch.float64)
        return TensorDataset(inputs, inputs[:, :3].argmax(dim=1), torch.arange(ROWS))

    def inner(self, v, theta, batch):
        inputs, labels, rows = batch
        return (v.weights[rows] * cross_entropy(theta(inputs), labels, reduction="none")).mean()

    def outer(self, v, theta, batch):
        return cross_entropy(theta(batch[0]), batch[1])


@pytest.fixture
def weighted():
    return Weighted


@pytest.fixture
def made():
    def make(settings=None, **members):
        return type("Mine", (Weighted,), members)(**settings or {})

    return make


@pytest.fixture
def trained():
    def train(task, method="itd", steps=1, seed=0, rates=(0.1,), **settings):
        if "inner_steps" in task.method(method).specs():
            settings = {"inner_steps": 2} | settings
        rows = [task.configure(method, {"inner_lr": rate} | settings) for rate in rates]
        learner = task.learner(Pack(rows, seed=seed))
        for _ in range(steps):
            learner.advance()
        return learner

    return train
