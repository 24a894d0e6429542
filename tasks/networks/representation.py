"""Hyper-representation learning, after Sow, Ji and Liang (2022)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset

from bisweep.methods import AutogradObjective, setting
from bisweep.settings import inherited
from bisweep.tasks.base import TASKS
from bisweep.tasks.display import Display, Lines
from bisweep.tasks.lbfgs import lbfgs
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.networks import defaults
from bisweep.tasks.networks.common import CLASSES, IdxNetwork, Pixels, classified
from bisweep.tasks.retraining import Retraining

FEATURES = 84


@TASKS.register("representation-mnist")
@dataclass(frozen=True)
class Representation(IdxNetwork):
    """v is LeNet-5 up to its 84 features, and θ a linear classifier of them."""

    shared_defaults, method_defaults = defaults.REPRESENTATION
    display = Display(
        views=[
            Lines(
                "features",
                "The features of validation 2's images, by digit, along two principal components.",
                "features",
                axis_labels=("first component", "second component"),
                joined=False,
            )
        ]
    )

    rows: int = setting(5000, "images in train, and in validation 1", at_least=1, at_most=27500)
    val2_rows: int = setting(500, "images in validation 2", at_least=10, at_most=5000)
    ridge: float = setting(0.01, "g adds ridge/2·‖θ‖²", at_least=0)
    step_rows: int = inherited(IdxNetwork, "step_rows", 64)

    def modules(self) -> tuple[nn.Module, nn.Module]:
        lenet = nn.Sequential(
            Pixels(),
            *(nn.Conv2d(1, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, FEATURES), nn.Tanh()),
        )
        for layer in lenet:
            # torch's own start shrinks the features tenfold, and random features would be a straw man.
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
        head = nn.Linear(FEATURES, CLASSES, bias=False)
        nn.init.zeros_(head.weight)
        return lenet, head

    def dataset(self, split: str, seed: int) -> Dataset:
        images, labels = self.labelled(split, seed, val2=self.val2_rows, train=self.rows, val1=self.rows)
        return TensorDataset(images.float(), labels)

    def features(self, v: nn.Module, batch: list[Tensor]) -> list[Tensor]:
        return [v(batch[0]), batch[1]]

    def inner(self, v: nn.Module, theta: nn.Linear, batch: list[Tensor]) -> Tensor:
        return self.outer(v, theta, batch) + self.ridge / 2 * theta.weight.square().sum()

    def outer(self, v: nn.Module, theta: nn.Linear, batch: list[Tensor]) -> Tensor:
        return cross_entropy(theta(batch[0]), batch[1])

    def metrics(self, v: nn.Module, theta: nn.Linear, batch: list[Tensor]) -> dict[str, Tensor]:
        return classified(theta(batch[0]), batch[1])

    def retraining(self) -> list[Retraining]:
        return [Retraining("task", passes=1)]  # through LeNet, beside which the solve is quick

    def retrain(self, v: nn.Module, theta: nn.Linear, train: TensorDataset, seed: int) -> None:
        """Computes the features once, and solves for the classifier, in which g is convex."""
        images, labels = train.tensors
        features = torch.cat([v(chunk) for chunk in images.split(self.chunk_rows)])

        def g(_: Tensor, weights: Tensor, rows: Any) -> Tensor:
            loss = cross_entropy((weights.view_as(theta.weight) @ features.T)[None], labels[None])
            return (loss + self.ridge / 2 * weights.square().sum()).view(1)

        start = theta.weight.detach().view(1, -1)
        solution = lbfgs(AutogradObjective(g), start[:, :0], start, tolerance=1e-4, most_evaluations=200)
        theta.weight.data = solution.theta.view_as(theta.weight)

    def details(self, learner: ModuleLearner, row: int) -> dict:
        (images, labels), _ = learner.cache.reader.first("val2", 500)
        with learner.modules(row) as (v, _):
            features = v(images)
        features = features - features.mean(0)
        points = features @ features.svd().V[:, :2]
        return {"features": {str(digit): points[labels == digit].T.tolist() for digit in range(CLASSES)}}
