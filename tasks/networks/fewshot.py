"""Few-shot learning in the ANIL form, after Ji, Yang and Liang (2021)."""

from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from bisweep.methods import UsageError, setting
from bisweep.settings import inherited
from bisweep.tasks.base import TASKS, Learner, Predictor
from bisweep.tasks.display import Display, ImageSheet
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.networks import defaults, omniglot
from bisweep.tasks.networks.common import BuiltInNetwork, Pixels, classified
from bisweep.tasks.networks.heads import STEPS, fit_heads
from bisweep.tasks.retraining import Retraining

EPISODES_SHOWN, WARM_UP_STEPS = 4, 50


@TASKS.register("fewshot-omniglot")
@dataclass(frozen=True)
class FewShot(BuiltInNetwork):
    """v is a convolutional network, and θ a linear head for each episode of a fixed pool."""

    shared_defaults, method_defaults = defaults.FEWSHOT
    paired_rows = True
    display = Display(
        views=[ImageSheet("queries", "Queries of unseen characters, labelled by new heads.", "queries")]
    )

    ways: int = setting(5, "classes in an episode", at_least=2, at_most=60)
    shots: int = setting(1, "drawings of each class in an episode's support", at_least=1)
    queries: int = setting(2, "drawings of each class among its queries", at_least=1)
    width: int = setting(16, "channels of each block, and so features", at_least=1, at_most=1024)
    episodes: int = setting(1000, "episodes in the pool", at_least=1, at_most=20000)
    val2_episodes: int = setting(48, "episodes in validation 2", at_least=1, at_most=20000)
    test_episodes: int = setting(200, "episodes in test", at_least=1, at_most=20000)
    ridge: float = setting(0.1, "g adds ridge/2·‖θ_i‖²", above=0)
    step_rows: int = inherited(BuiltInNetwork, "step_rows", 4)
    chunk_rows: int = inherited(BuiltInNetwork, "chunk_rows", 8)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shots + self.queries > omniglot.DRAWINGS:
            raise UsageError(f"shots + queries may be at most {omniglot.DRAWINGS}, a character's drawings")

    def modules(self) -> tuple[nn.Module, nn.Module]:
        v = nn.Sequential(Pixels())
        for channels in pairwise([1, *[self.width] * 4]):
            # Pooling before the ReLU gives the same values, for less work.
            convolution = nn.Conv2d(*channels, 3, padding=1, bias=False)
            v.extend([convolution, nn.BatchNorm2d(self.width), nn.MaxPool2d(2), nn.ReLU()])
        heads = torch.zeros(self.episodes, self.width, self.ways)
        return v.append(nn.Flatten()), nn.ParameterDict({"heads": heads})

    def dataset(self, split: str, seed: int) -> Dataset:
        """Episodes as rows: the support in train, the queries in validation 1, and both in the rest."""
        count = {"val2": self.val2_episodes, "test": self.test_episodes}.get(split, self.episodes)
        drawings = slice(self.shots * (split == "val1"), self.shots + self.queries * (split != "train"))
        characters = omniglot.characters(split)
        images = omniglot.episodes(characters, count, self.ways, drawings, 0 if split == "test" else seed)
        return TensorDataset(images, torch.arange(count))

    def features(self, v: nn.Module, batch: list[Tensor]) -> list[Tensor]:
        images, episodes = batch
        return [v(images.flatten(0, 1)).unflatten(0, images.shape[:2]), episodes]

    def inner(self, v: nn.Module, theta: nn.ParameterDict, batch: list[Tensor]) -> Tensor:
        heads = theta["heads"][batch[1]]
        return self._scores(batch[0] @ heads)["loss"] + self.ridge / 2 * heads.square().sum() / len(heads)

    def outer(self, v: nn.Module, theta: nn.ParameterDict, batch: list[Tensor]) -> Tensor:
        return self._scores(batch[0] @ theta["heads"][batch[1]])["loss"]

    def metrics(self, v: nn.Module, theta: nn.ParameterDict, batch: list[Tensor]) -> dict[str, Tensor]:
        return self._scores(self._by_new_heads(batch[0]))

    def retraining(self) -> list[Retraining]:
        """A recipe that trains nothing, since `metrics` fits new heads for every score."""
        return [Retraining("task", passes=STEPS * self.val2_episodes / self.episodes)]

    def retrained(self, learner: ModuleLearner, recipe: Retraining) -> Learner:
        if not learner.state.step:  # v's BatchNorm has no statistics until some rows have passed through it
            recipe = Retraining("sgd", passes=WARM_UP_STEPS * 4 / self.episodes, batch_size=4)
        return learner.retrained(recipe)

    def predictor(self, learner: ModuleLearner, row: int) -> Predictor:
        """The model is v, since the pool's heads are of no use on other characters."""
        (images, _), _ = learner.cache.reader.first("val2", 1)
        with learner.modules(row) as (v, _):
            return Predictor(deepcopy(v).cpu(), images[0].float().cpu())

    def details(self, learner: ModuleLearner, row: int) -> dict:
        batch, _ = learner.cache.reader.first("val2", EPISODES_SHOWN)
        with learner.modules(row) as (v, _):
            given = self._by_new_heads(self.features(v, batch)[0]).argmax(-1).flatten()[:40]
        images = batch[0][:, self.shots * self.ways :].flatten(0, 1)[: len(given)]
        true = self._labels(len(given), given.device)
        return {"queries": {"images": images.tolist(), "given": given.tolist(), "true": true.tolist()}}

    def fetch(self) -> list[Path]:
        return omniglot.files()

    def _by_new_heads(self, features: Tensor) -> Tensor:
        support, queries = features.tensor_split([self.shots * self.ways], dim=1)
        labels = self._labels(support.shape[1], support.device)
        return queries @ fit_heads(support, labels, self.ways, self.ridge)

    def _scores(self, logits: Tensor) -> dict[str, Tensor]:
        logits = logits.flatten(0, 1)
        return classified(logits, self._labels(len(logits), logits.device))

    def _labels(self, count: int, device: torch.device) -> Tensor:
        return torch.arange(count, device=device) % self.ways
