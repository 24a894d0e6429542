"""The paper's cleaning tasks: images, some of whose training labels are redrawn at random."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from bisweep.methods import Settings, setting
from bisweep.tasks.base import TASKS
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.cache import cached, checksum
from bisweep.tasks.cleaning.data import Split, Splits
from bisweep.tasks.cleaning.defaults import DIGITS_METHOD_DEFAULTS, DIGITS_SHARED_DEFAULTS
from bisweep.tasks.cleaning.sources import IdxSet, digits
from bisweep.tasks.cleaning.task import CleaningTask
from bisweep.tasks.reference_fit import ReferenceFit

CLASSES = 10
IMAGES_SHOWN = 40


@dataclass(frozen=True)
class NoisyImages(CleaningTask):
    noise: float = setting(0.5, "share of training labels redrawn from all classes", at_least=0, at_most=1)

    prunes_safely = ("bome", "bsg1", "aid_cg", "aid_fp", "itd", "bvfsm", "penalty", "vrbo")
    validation_rows: ClassVar[int]
    side: ClassVar[int]
    brightest: ClassVar[int]

    @abstractmethod
    def pool(self) -> Split:
        """Every row that is not test."""

    def prepare(self) -> str:
        pool = self.pool()
        return checksum(pool.features, pool.labels)

    def splits(self, seed: int) -> Splits:
        pool, generator = self.pool(), torch.Generator().manual_seed(seed)
        order = torch.randperm(len(pool.labels), generator=generator)
        sizes = [len(order) - 2 * self.validation_rows, self.validation_rows, self.validation_rows]
        train, *validation = (
            Split(pool.features.index_select(0, rows), pool.labels[rows]) for rows in order.split(sizes)
        )
        # The rows are shuffled already, so the first of them are a random choice.
        redrawn = round(self.noise * sizes[0])
        given = train.labels.clone()
        given[:redrawn] = torch.randint(CLASSES, (redrawn,), generator=generator)
        return Splits(Split(train.features, given), validation[0], validation[1], CLASSES, train.labels)

    def controls(self) -> Mapping[str, Settings]:
        return {**super().controls(), "clean_labels": ReferenceFit("clean_labels")}

    def details(self, learner: Any, row: int) -> dict[str, Any]:
        if not isinstance(learner, BilevelLearner):
            return {}
        prepared = self.prepared(learner.pack.seed, learner.pack.device)
        splits, v = prepared.splits, learner.state.v[row].cpu()
        assert splits.true_labels is not None
        # Many weights end at exactly 0; among equals, show the rows that the model fits worst.
        losses = prepared.loss("train").fit(learner.state.theta[row : row + 1]).losses[0].cpu()
        by_loss = losses.argsort(descending=True, stable=True)
        rows = by_loss[v[by_loss].argsort(stable=True)[:IMAGES_SHOWN]]
        images = splits.train.features[rows].long() * 255 // self.brightest
        return {
            "lowest_weighted": {
                "images": images.reshape(-1, self.side, self.side).tolist(),
                "given": splits.train.labels[rows].tolist(),
                "true": splits.true_labels[rows].tolist(),
                "weights": v[rows].tolist(),
            }
        }


@TASKS.register("cleaning-digits")
@dataclass(frozen=True)
class CleaningDigits(NoisyImages):
    """Hyper-cleaning of scikit-learn's 8 × 8 digits: small, and needs no download."""

    shared_defaults = DIGITS_SHARED_DEFAULTS
    method_defaults = DIGITS_METHOD_DEFAULTS
    validation_rows = 200
    side = 8
    brightest = 16

    def pool(self) -> Split:
        return digits(test=False)

    def test_split(self) -> Split:
        return digits(test=True)


@dataclass(frozen=True)
class IdxImages(NoisyImages):
    dataset: ClassVar[str]
    validation_rows = 5000
    side = 28
    brightest = 255

    def prepare(self) -> str:
        IdxSet(self.dataset).check_sizes()
        return super().prepare()

    def fetch(self) -> list[Path]:
        return IdxSet(self.dataset).fetch()

    def pool(self) -> Split:
        return IdxSet(self.dataset).load(test=False)

    def test_split(self) -> Split:
        return IdxSet(self.dataset).load(test=True)

    def pretrain(self, seed: int, device: torch.device) -> Tensor:
        pretrain = super().pretrain
        name = f"{self.name}-start-noise{self.noise!r}-seed{seed}"
        return cached(name, lambda: pretrain(seed, device).cpu()).to(device)


@TASKS.register("cleaning-mnist")
@dataclass(frozen=True)
class CleaningMnist(IdxImages):
    """Hyper-cleaning of MNIST: 50000 training rows, a linear classifier."""

    dataset = "MNIST"


@TASKS.register("cleaning-fashion")
@dataclass(frozen=True)
class CleaningFashion(IdxImages):
    """Hyper-cleaning of Fashion-MNIST: 50000 training rows, a linear classifier."""

    dataset = "FashionMNIST"
