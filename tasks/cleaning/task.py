"""Hyper-cleaning: learn a weight for each training row, so that wrongly labelled rows stop counting."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from bisweep.methods import Box, Problem, Settings, Sizes, footprint_of
from bisweep.tasks.base import CPU, Inputs, Learner, Pack, Predictor, Scores, classifier_scores
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.cache import checksum, data_folder
from bisweep.tasks.cleaning.controls import control
from bisweep.tasks.cleaning.data import Prepared, Scale, Split, Splits
from bisweep.tasks.cleaning.defaults import METHOD_DEFAULTS, SHARED_DEFAULTS
from bisweep.tasks.cleaning.display import DISPLAY, rows_found
from bisweep.tasks.cleaning.objective import CrossEntropy
from bisweep.tasks.hypergradient import ConvexTask
from bisweep.tasks.reference_fit import ReferenceFit
from bisweep.tasks.retraining import Retraining

#: The most that a pack on a CPU may hold beside its data.
PACK_BYTES = 2**30


class CleaningLearner(BilevelLearner):
    def __init__(self, pack: Pack, problem: Problem, theta0: Tensor, scale: Scale) -> None:
        super().__init__(pack, problem, theta0.new_full((problem.inner.rows,), 0.5), theta0)
        self.scale = scale

    def learned(self, row: int) -> dict[str, Any]:
        """v and θ, and the `mean` and `deviation` by which θ expects a row to have been standardised."""
        return super().learned(row) | asdict(self.scale)


@dataclass(frozen=True)
class CleaningTask(ConvexTask):
    """f = cross-entropy on validation 1; g = mean(v · cross-entropy on train) + ridge · ‖θ‖², v in [0, 1].

    A subclass supplies `splits`, and `test_split` if it has one. It must be a frozen dataclass whose fields
    tell its data apart (a `Splits` may be one), because equal tasks share their prepared data.
    """

    family = "cleaning"
    display = DISPLAY
    shared_defaults = SHARED_DEFAULTS
    method_defaults = METHOD_DEFAULTS
    ridge: ClassVar[float] = 0.001

    @abstractmethod
    def splits(self, seed: int) -> Splits: ...

    def test_split(self) -> Split | None:
        return None

    def prepare(self) -> str:
        for cache in (_prepared, _start, _shape):  # the rows may have changed since this process read them
            cache.cache_clear()
        splits = self.splits(0)
        parts = (splits.train, splits.validation1, splits.validation2)
        return checksum(*(tensor for part in parts for tensor in (part.features, part.labels)))

    def inputs(self, test: bool) -> Inputs:
        if not test or (split := self.test_split()) is None:
            return {}
        rows, true_labels = checksum(split.features, split.labels), self.splits(0).true_labels
        # Only the scores on test, and the controls, read the true labels.
        return {
            "the rows of test": rows,
            "the true labels": "" if true_labels is None else checksum(true_labels),
        }

    def prepared(self, seed: int, device: torch.device = CPU) -> Prepared:
        return _prepared(self, seed, device, data_folder())

    def start(self, seed: int, device: torch.device = CPU) -> Tensor:
        """θ₀, `[classes, d + 1]`."""
        return _start(self, seed, device, data_folder())

    def pretrain(self, seed: int, device: torch.device) -> Tensor:
        """300 heavy-ball steps on the training rows as they are labelled, from a random point."""
        loss = self.prepared(seed, device).loss("train")
        generator = torch.Generator().manual_seed(seed)
        uniform = torch.rand(1, loss.classes * loss.features.width, generator=generator)
        theta = ((2 * uniform - 1) / math.sqrt(loss.features.width)).to(device, loss.features.dtype)
        velocity, no_weights = torch.zeros_like(theta), theta.new_zeros(1, 0)
        for _ in range(300):
            velocity = 0.9 * velocity + loss.at(no_weights, theta).grad_theta
            theta = theta - 0.01 * velocity
        return theta.reshape(loss.classes, -1)

    def problem(self, seed: int, device: torch.device = CPU) -> Problem:
        prepared = self.prepared(seed, device)
        inner = prepared.loss("train", weighted=True, ridge=self.ridge)
        return Problem(prepared.loss("validation1"), inner, project=Box(0, 1))

    def learner(self, pack: Pack) -> Learner:
        if isinstance(pack.rows[0], ReferenceFit):
            return control(pack, pack.rows[0].control, self.prepared(pack.seed, pack.device), self.ridge)
        problem, theta = self.problem(pack.seed, pack.device), self.start(pack.seed, pack.device)
        return CleaningLearner(pack, problem, theta, self.prepared(pack.seed, pack.device).scale)

    def controls(self) -> Mapping[str, Settings]:
        return {name: ReferenceFit(name) for name in ("no_cleaning", "validation_only")}

    def validate(self, learner: Any) -> Scores:
        loss = self.prepared(learner.pack.seed, learner.pack.device).loss("validation2")
        scores = {f"val2_{name}": score for name, score in _scores(loss, learner.state.theta).items()}
        return scores | self.hypergradient_scores(learner)

    def test(self, learner: Any) -> Scores:
        split, device = self.test_split(), learner.pack.device
        if split is None:
            return {}
        prepared = self.prepared(learner.pack.seed, device)
        features = prepared.scale.features(split.features, device)
        splits, state = prepared.splits, learner.state
        scores = _scores(CrossEntropy(features, split.labels.to(device), splits.classes), state.theta)
        is_own = isinstance(learner, BilevelLearner) and not learner.is_retrained
        if is_own and splits.true_labels is not None:
            scores |= rows_found(state.v, (splits.train.labels != splits.true_labels).to(device))
        return scores | self.hypergradient_scores(learner)

    def retrained(self, learner: Any, recipe: Retraining) -> Learner:
        spectrum = self.prepared(learner.pack.seed, learner.pack.device).spectrum
        return learner.retrained(recipe, spectrum and partial(spectrum.solve, self.ridge))

    def predictor(self, learner: Any, row: int) -> Predictor:
        """A linear layer from float32 rows on the scale of `splits` to class logits."""
        prepared = self.prepared(learner.pack.seed, learner.pack.device)
        theta = learner.state.theta[row].cpu().reshape(prepared.splits.classes, -1)
        weight = theta[:, :-1] / prepared.scale.deviation
        layer = torch.nn.Linear(weight.shape[1], len(weight))
        layer.load_state_dict({"weight": weight, "bias": theta[:, -1] - prepared.scale.mean * weight.sum(1)})
        return Predictor(layer.eval(), prepared.splits.validation1.features[:2].to(torch.float32, copy=True))

    def gains_from_gpu(self) -> bool:
        rows, _, width = _shape(self, data_folder())
        return rows * width >= 1_000_000

    def pack_size(self, method: Settings, device_type: str) -> int:
        if device_type != "cpu":
            return 1024
        rows, classes, _ = _shape(self, data_folder())
        # Products reach full speed at 150 logits a data row. Small data needs more, to outweigh Python.
        quickest = max(150 // classes, min(300_000 // (rows * classes), 64))
        fixed = self.memory(method, 0)
        return max(1, min(quickest, PACK_BYTES // (self.memory(method, 1) - fixed)))

    def memory(self, method: Settings, rows: int) -> int:
        data_rows, classes, width = _shape(self, data_folder())
        theta = classes * width
        held = footprint_of(method, Sizes(data_rows, data_rows // 5, data_rows, theta))
        point = held.rows * (classes + 4) + 3 * theta
        entries = (4 + held.points) * point + 16 * (data_rows + theta) + held.numbers
        # The data is there raw and standardised.
        return 8 * data_rows * width + 4 * entries * rows


def _scores(loss: CrossEntropy, theta: Tensor) -> Scores:
    fit = loss.fit(theta)
    correct = fit.probabilities.max(dim=1).indices == loss.labels
    return classifier_scores(fit.losses.mean(dim=1), correct)


@lru_cache(maxsize=3)
def _prepared(task: CleaningTask, seed: int, device: torch.device, folder: Path) -> Prepared:
    splits = task.splits(seed)
    scale = Scale.of(splits.train.features)
    names = ("train", "validation1", "validation2")
    features = {name: scale.features(getattr(splits, name).features, device) for name in names}
    return Prepared(splits, scale, features)


@lru_cache(maxsize=16)
def _start(task: CleaningTask, seed: int, device: torch.device, folder: Path) -> Tensor:
    return task.pretrain(seed, device)


@lru_cache(maxsize=3)
def _shape(task: CleaningTask, folder: Path) -> tuple[int, int, int]:
    """Training rows, classes and d + 1."""
    splits = task.splits(0)
    return len(splits.train.labels), splits.classes, splits.train.features.shape[1] + 1
