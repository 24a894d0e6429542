"""Data set distillation (Wang, Zhu, Torralba, Efros, 2018), with a linear classifier."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset

from bisweep.methods import Settings, setting
from bisweep.settings import inherited
from bisweep.tasks.base import TASKS
from bisweep.tasks.display import Display, ImageSheet
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.networks import defaults
from bisweep.tasks.networks.common import CLASSES, SIDE, IdxNetwork, classified
from bisweep.tasks.networks.heads import STEPS, fit_heads
from bisweep.tasks.retraining import Baseline, Retraining

IMAGES_SHOWN = 40


@TASKS.register("distillation-mnist")
@dataclass(frozen=True)
class Distillation(IdxNetwork):
    """v is a few synthetic images, on which a linear classifier θ should learn the real digits."""

    shared_defaults, method_defaults = defaults.DISTILLATION
    display = Display(
        views=[ImageSheet("distilled", "The distilled images, from black at the least to white.", "images")]
    )

    per_class: int = setting(1, "synthetic images of each digit", at_least=1, at_most=100)
    start: str = setting("noise", "what the images are at first", choices=("noise", "real"))
    rows: int = setting(10000, "real images in validation 1", at_least=1, at_most=50000)
    val2_rows: int = setting(2000, "images in validation 2", at_least=1, at_most=5000)
    ridge: float = setting(0.1, "g adds ridge/2·‖θ‖²", above=0)
    step_rows: int = inherited(IdxNetwork, "step_rows", 128)

    def modules(self) -> tuple[nn.Module, nn.Module]:
        images = 0.01 * torch.randn(self.per_class * CLASSES, SIDE, SIDE)
        if self.start == "real":
            real, labels = self.labelled("spare", torch.initial_seed(), **self._sizes())
            chosen = [real[labels == digit][: self.per_class] for digit in range(CLASSES)]
            images = torch.stack(chosen, dim=1).flatten(0, 1) / 255
        theta = nn.Linear(SIDE * SIDE, CLASSES, bias=False)
        nn.init.zeros_(theta.weight)
        return nn.ParameterDict({"images": images}), theta

    def dataset(self, split: str, seed: int) -> Dataset:
        if split == "train":  # a row names one of v's images
            return TensorDataset(torch.arange(self.per_class * CLASSES))
        images, labels = self.labelled(split, seed, **self._sizes())
        return TensorDataset(images.float(), labels)

    def inner(self, v: nn.ParameterDict, theta: nn.Linear, batch: list[Tensor]) -> Tensor:
        loss = cross_entropy(theta(v["images"][batch[0]].flatten(1)), batch[0] % CLASSES)
        return loss + self.ridge / 2 * theta.weight.square().sum()

    def outer(self, v: nn.ParameterDict, theta: nn.Linear, batch: list[Tensor]) -> Tensor:
        return cross_entropy(self.predict(v, theta, batch), batch[1])

    def predict(self, v: nn.ParameterDict, theta: nn.Linear, batch: list[Tensor]) -> Tensor:
        return theta(batch[0].flatten(1)) / 255

    def metrics(self, v: nn.ParameterDict, theta: nn.Linear, batch: list[Tensor]) -> dict[str, Tensor]:
        return classified(self.predict(v, theta, batch), batch[1])

    def refit(self, v: nn.ParameterDict, theta: nn.Linear) -> nn.Module:
        """A new classifier of the images. A penalty method's own θ has seen the real rows too."""
        images, fresh = v["images"].flatten(1), nn.Linear(SIDE * SIDE, CLASSES, bias=False)
        labels = torch.arange(len(images), device=images.device) % CLASSES
        fresh.weight = nn.Parameter(fit_heads(images[None], labels, CLASSES, self.ridge)[0].T.contiguous())
        return fresh

    def retraining(self) -> list[Retraining]:
        """A recipe that trains nothing, since `refit` fits θ to the images for every score."""
        return [Retraining("task", passes=STEPS)]

    def controls(self) -> dict[str, Settings]:
        return {"real_images": Baseline(inner_lr=0.1, inner_steps=1, variant="real")}

    def variant(self, name: str) -> "Distillation":
        return replace(self, start=name)

    def details(self, learner: ModuleLearner, row: int) -> dict:
        images = learner.learned(row)["v"]["images"][:IMAGES_SHOWN]
        grey = 255 * (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
        labels = [index % CLASSES for index in range(len(images))]
        return {"images": {"images": grey.round().int().tolist(), "given": labels}}

    def gains_from_gpu(self) -> bool:
        return False

    def _sizes(self) -> dict[str, int]:
        return {"val2": self.val2_rows, "val1": self.rows, "spare": 5000}
