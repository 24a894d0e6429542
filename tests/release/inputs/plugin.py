"""A user's method, with a variable of its own, and a user's network."""

from dataclasses import dataclass

import torch
from torch import nn

from bisweep.methods import METHODS, DescendingMethod, setting
from bisweep.tasks import TASKS, NetworkTask


@METHODS.register("averaged")
@dataclass(frozen=True)
class Averaged(DescendingMethod):
    """A one-step hypergradient, averaged over the steps."""

    keep: float = setting(0.5, "the share of the average that stays", at_least=0, below=1)

    def init(self, problem, state):
        return state.update(average=torch.zeros_like(state.v))

    def step(self, problem, state):
        theta = self.descend(problem.inner, state.v, state.theta)
        f, g = problem.outer.at(state.v, theta), problem.inner.at(state.v, theta)
        average = self.keep * state["average"] + (1 - self.keep) * (f.grad_v - g.mixed(f.grad_theta))
        return self.move_v(problem, state.update(theta=theta, average=average), average)


@TASKS.register("clouds")
@dataclass(frozen=True)
class Clouds(NetworkTask):
    """Three clouds of points, with a third of the training labels wrong."""

    hidden: int = setting(6, "units in the hidden layer", at_least=1)

    def network(self):
        return nn.Sequential(nn.Linear(3, self.hidden), nn.Tanh(), nn.Dropout(0.5), nn.Linear(self.hidden, 3))

    def split(self, name, seed):
        # Whole numbers, so that the data's checksum is the same on every processor.
        generator = torch.Generator().manual_seed(["train", "val1", "val2", "test"].index(name))
        labels = torch.arange(60) % 3
        points = 2 * torch.eye(3)[labels] + torch.randint(-8, 9, (60, 3), generator=generator) / 8
        if name == "train":
            labels[:20] = (labels[:20] + 1) % 3
        return points, labels
