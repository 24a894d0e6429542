"""Meta-Weight-Net (Shu et al., 2019): a small network turns each row's loss into its weight."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset

from bisweep.methods import Settings, setting
from bisweep.settings import inherited
from bisweep.tasks.base import TASKS
from bisweep.tasks.display import Display, Lines
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.networks import defaults
from bisweep.tasks.networks.common import CLASSES, IdxNetwork, Pixels, classified
from bisweep.tasks.retraining import Retraining

CLEAN_ROWS = 1000


@TASKS.register("weightnet-fashion")
@dataclass(frozen=True)
class WeightNet(IdxNetwork):
    """v weighs each training row by its loss, and θ is a convolutional network on noisy Fashion-MNIST."""

    images = "FashionMNIST"
    shared_defaults, method_defaults = defaults.WEIGHTNET
    exact_gradients = False  # the weight's input is detached, as in the authors' code
    display = Display(
        views=[Lines("weights", "The learned weight of a row.", "weights", axis_labels=("loss", "weight"))]
    )

    noise: float = setting(0.4, "share of training labels changed to another class", at_least=0, at_most=1)
    imbalance: float = setting(1.0, "a long tail: the largest class over the smallest", at_least=1)
    rows: int = setting(3000, "images in train, before the tail is cut", at_least=100, at_most=54000)
    val2_rows: int = setting(1000, "images in validation 2", at_least=1, at_most=5000)
    width: int = setting(16, "channels of each convolution", at_least=1, at_most=1024)
    blocks: int = setting(0, "3 × 3 convolutions after the first one", at_least=0, at_most=100)
    weighted: bool = setting(True, "false gives every row the weight 1")
    step_rows: int = inherited(IdxNetwork, "step_rows", 100)

    def modules(self) -> tuple[nn.Module, nn.Module]:
        v = nn.Sequential(nn.Linear(1, 100), nn.ReLU(), nn.Linear(100, 1), nn.Sigmoid())
        width, theta = self.width, nn.Sequential(Pixels())
        later = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(self.blocks))
        for convolution in (nn.Conv2d(1, width, 4, stride=4, bias=False), *later):
            theta.extend([convolution, nn.BatchNorm2d(width), nn.ReLU()])
        theta.extend([nn.Flatten(), nn.Linear(49 * width, 64), nn.ReLU(), nn.Linear(64, CLASSES)])
        return v, theta

    def dataset(self, split: str, seed: int) -> Dataset:
        images, labels = self.labelled(split, seed, val2=self.val2_rows, val1=CLEAN_ROWS, train=self.rows)
        if split == "train":
            kept = torch.rand(len(labels)) < self.imbalance ** (-labels / (CLASSES - 1))
            images, labels = images[kept], labels[kept]
            # The rows are shuffled already, so the first of them are a random choice.
            wrong = labels[: round(self.noise * len(labels))]
            wrong.add_(torch.randint_like(wrong, 1, CLASSES)).remainder_(CLASSES)
        return TensorDataset(images.float(), labels)

    def inner(self, v: nn.Module, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        losses = cross_entropy(theta(batch[0]), batch[1], reduction="none")
        return (v(losses.detach()[:, None])[:, 0] * losses if self.weighted else losses).mean()

    def outer(self, v: nn.Module, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        return cross_entropy(theta(batch[0]), batch[1])

    def metrics(self, v: nn.Module, theta: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        return classified(theta(batch[0]), batch[1])

    def retraining(self) -> list[Retraining]:
        return [Retraining("adam", rate, passes=5, batch_size=100) for rate in (0.003, 0.01, 0.03)]

    def controls(self) -> dict[str, Settings]:
        return defaults.WEIGHTNET_CONTROLS

    def variant(self, name: str) -> "WeightNet":
        return replace(self, weighted=False)

    def details(self, learner: ModuleLearner, row: int) -> dict:
        losses = torch.linspace(0, 6, 61, device=learner.pack.device)
        with learner.modules(row) as (v, _):
            return {"weights": {"": [losses.tolist(), v(losses[:, None])[:, 0].tolist()]}}
