"""Learnable regularisation: one ridge strength for each word of 20 Newsgroups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bisweep.methods import Method, Problem, Settings, Sizes, footprint_of, setting
from bisweep.tasks.base import CPU, TASKS, Inputs, Learner, Pack, Predictor, Scores, classifier_scores
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.cache import cached, data_folder
from bisweep.tasks.hypergradient import ConvexTask
from bisweep.tasks.regularization import data as newsgroups
from bisweep.tasks.regularization.controls import LogisticRegression, NoRegularization, pretrain
from bisweep.tasks.regularization.data import CLASSES, FEATURES, HALF_ROWS, MERGED_FEATURES, Columns
from bisweep.tasks.regularization.defaults import METHOD_DEFAULTS, SHARED_DEFAULTS
from bisweep.tasks.regularization.objective import Ridge, regularization_problem
from bisweep.tasks.regularization.sparse import SparseRows
from bisweep.tasks.retraining import Retraining

#: A fitted model is sure of most training rows, so a class's variance p(1 − p) is about this small.
VARIANCE = 3e-4


@dataclass(frozen=True)
class Prepared:
    """One seed's splits and start, ready on a device. All but `validation2` are over `columns`."""

    train: SparseRows
    validation1: SparseRows
    validation2: SparseRows
    columns: Columns
    theta0: Tensor

    def problem(self) -> Problem:
        return regularization_problem(self.train, self.validation1, self.columns.copies)

    def curvatures(self, v: Tensor) -> Tensor:
        """`[P, columns, 1]`: a guess of the diagonal of g's Hessian near its minimum."""
        return (VARIANCE * self._mean_squares + self._ridge.strengths(v, CLASSES)).unsqueeze(2)

    @cached_property
    def _ridge(self) -> Ridge:
        return Ridge.of(self.columns.copies)

    @cached_property
    def _mean_squares(self) -> Tensor:
        squares = replace(self.train.transposed, entries=self.train.transposed.entries.square())
        return squares.product(squares.entries.new_ones(len(self.train), 1))[:, 0] / len(self.train)


class NewsgroupsLearner(BilevelLearner):
    def __init__(self, pack: Pack, data: Prepared) -> None:
        super().__init__(pack, data.problem(), torch.zeros_like(data.columns.copies), data.theta0)
        self.data = data

    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """A run goes on as it began. In format 2, a user's method began on merged features."""
        super().load(rows)
        if self.state.v.shape[1] < len(self.data.columns.copies):
            merged = _prepared(True, self.pack.seed, self.pack.device, data_folder())
            NewsgroupsLearner.__init__(self, self.pack, merged)
            super().load(rows)

    def learned(self, row: int) -> dict[str, Any]:
        """v and θ over all the features, whether or not training merged them."""
        spread = self.data.columns.spread
        v, theta = (spread(x[row : row + 1])[0].cpu() for x in (self.state.v, self.state.theta))
        return {"v": v[:, 0], "theta": theta}


@TASKS.register("regularization-20news")
@dataclass(frozen=True)
class Newsgroups(ConvexTask):
    """Learn a ridge strength for each of the 130107 word features of 20 Newsgroups."""

    family = "regularization"
    shared_defaults = SHARED_DEFAULTS
    method_defaults = METHOD_DEFAULTS

    merge_duplicates: bool = setting(True, "hold identical features once, for the methods that allow it")

    def prepare(self) -> str:
        return newsgroups.checksum_of("training", "validation2")

    def inputs(self, test: bool) -> Inputs:
        return {"the rows of test": newsgroups.checksum_of("test")} if test else {}

    def fetch(self) -> list[Path]:
        return newsgroups.files()

    def prepared(self, seed: int, device: torch.device = CPU, method: Settings | None = None) -> Prepared:
        return _prepared(self._merges(method), seed, device, data_folder())

    def _merges(self, method: Settings | None) -> bool:
        """Whether equal features are merged, which keeps norms and inner products but not single entries.

        Adam divides by single entries, and whoever sets the v of a recipe's learner means them too.
        """
        by_entry = isinstance(method, Method) and (
            method.acts_by_entry() or "adam" in (method.outer_optimizer, method.inner_optimizer)
        )
        return self.merge_duplicates and not by_entry and not isinstance(method, Retraining)

    def _data(self, learner: Learner) -> Prepared:
        own = learner.data if isinstance(learner, NewsgroupsLearner) else None
        return own or self.prepared(learner.pack.seed, learner.pack.device)

    def controls(self) -> Mapping[str, Settings]:
        return {
            "no_regularization": NoRegularization("no_regularization"),
            "logistic_regression": LogisticRegression("logistic_regression"),
        }

    def learner(self, pack: Pack) -> Learner:
        data, first = self.prepared(pack.seed, pack.device, pack.rows[0]), pack.rows[0]
        if isinstance(first, NoRegularization | LogisticRegression):
            return first.learner(pack, data.train, data.validation1, data.theta0)
        return NewsgroupsLearner(pack, data)

    def retraining(self) -> Sequence[Retraining]:
        return [Retraining("lbfgs", passes=300, tolerance=1e-5)]

    def retrained(self, learner: Any, recipe: Retraining) -> Learner:
        data, v = learner.data, learner.state.v

        def precondition(v: Tensor, gradient: Tensor) -> Tensor:
            return (gradient.view(len(v), -1, CLASSES) / data.curvatures(v)).flatten(1)

        # Where v has strengthened the ridge, θ₀ would make g so large that any wild step seemed to lower it.
        shrunk = data.theta0 * (data.curvatures(torch.zeros_like(v)) / data.curvatures(v)).clamp(max=1)
        return learner.retrained(recipe, precondition, shrunk.flatten(1))

    def validate(self, learner: Any) -> Scores:
        data = self._data(learner)
        scores = _scores(data.validation2, data.columns.spread(learner.state.theta))
        return {f"val2_{name}": score for name, score in scores.items()} | self.hypergradient_scores(learner)

    def test(self, learner: Any) -> Scores:
        data, test = self._data(learner), newsgroups.held_out("test", learner.pack.device)
        return _scores(test, data.columns.spread(learner.state.theta)) | self.hypergradient_scores(learner)

    def predictor(self, learner: Any, row: int) -> Predictor:
        """A linear layer from float32 rows of `fetch_20newsgroups_vectorized` to class logits."""
        weight = self._data(learner).columns.spread(learner.state.theta[row : row + 1])[0].T.cpu()
        layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
        layer.load_state_dict({"weight": weight})
        example = newsgroups.held_out("validation2", CPU).x.to_scipy()[:2]
        return Predictor(layer.eval(), torch.from_numpy(example.toarray()))

    def details(self, learner: Any, row: int) -> dict[str, Any]:
        """The range of v over the features, which shows whether it moved at all."""
        v = learner.state.v[row : row + 1]
        if not v.numel():
            return {}
        v = self._data(learner).columns.spread(v)
        return {"v_min": float(v.min()), "v_max": float(v.max())}

    def pack_size(self, method: Settings, device_type: str) -> int:
        # On a CPU a second row pushes θ out of the cache, and each row gets slower.
        return 1 if device_type == "cpu" else 8

    def memory(self, method: Settings, rows: int) -> int:
        columns = MERGED_FEATURES if self._merges(method) else FEATURES
        held = footprint_of(method, Sizes(HALF_ROWS, HALF_ROWS, columns, columns * CLASSES))
        # A checkpoint copies the method's tables.
        entries = (30 + 3 * held.points) * columns * CLASSES + 2 * held.numbers
        return 100 * 2**20 + rows * entries * 4


def _scores(data: SparseRows, weights: Tensor) -> Scores:
    logits = data.x.times(weights)
    loss = torch.stack([cross_entropy(row, data.labels) for row in logits])
    return classifier_scores(loss, logits.argmax(dim=2) == data.labels)


@lru_cache(maxsize=3)
def _prepared(merged: bool, seed: int, device: torch.device, folder: Path) -> Prepared:
    """One seed's data. `folder` is only a key: a process may be pointed at other data."""
    train, validation1, columns = newsgroups.training_halves(seed, merged, device)
    # Always on the CPU, so that the cached start does not depend on which device asked first.
    theta0 = cached(
        f"20news-start-{'merged' if merged else 'full'}-seed{seed}",
        lambda: pretrain(newsgroups.training_halves(seed, merged, CPU)[0], CLASSES),
    )
    validation2 = newsgroups.held_out("validation2", device)
    return Prepared(train, validation1, validation2, columns.to(device), theta0.to(device))
