"""A task of your own: bisweep run decay-digits bome --plugin examples/new_task.py"""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from bisweep.methods import setting
from bisweep.tasks import TASKS, NetworkTask


@TASKS.register("decay-digits")
@dataclass(frozen=True)
class DecayDigits(NetworkTask):
    """Learn a weight decay for each weight and bias tensor of a small network, on scikit-learn's digits."""

    hidden: int = setting(32, "units in the hidden layer", at_least=1)

    def network(self) -> nn.Module:
        return nn.Sequential(nn.Linear(64, self.hidden), nn.Tanh(), nn.Linear(self.hidden, 10))

    def split(self, name: str, seed: int) -> tuple[Tensor, Tensor]:
        pixels, labels = load_digits(return_X_y=True)
        # The seed shuffles the first 1400 rows; test is always the rest.
        order = torch.randperm(1400, generator=torch.Generator().manual_seed(seed))
        train, val1, val2 = order.split([600, 400, 400])
        rows = {"train": train, "val1": val1, "val2": val2, "test": torch.arange(1400, len(labels))}[name]
        return torch.tensor(pixels / 16, dtype=torch.float32)[rows], torch.tensor(labels)[rows]

    def initial_v(self, parameters: dict[str, Tensor], train_rows: int) -> Tensor:
        return torch.full((len(parameters),), -5.0)

    def inner(self, v: Tensor, parameters: dict[str, Tensor], losses: Tensor, rows: Tensor | slice) -> Tensor:
        sizes = torch.stack([tensor.square().sum() for tensor in parameters.values()])
        return losses.mean() + (v.exp() * sizes).sum()
