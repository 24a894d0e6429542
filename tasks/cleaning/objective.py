"""Cross-entropy of a linear classifier, with every derivative in closed form.

Logits and their kin are `[P, classes, n]`, and θ is a flattened `[classes, d + 1]` with the bias last.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import tee

import torch
import torch.nn.functional as F
from torch import Tensor

from bisweep.methods import Objective, Point, dot
from bisweep.tasks.cleaning.batch import Batch
from bisweep.tasks.cleaning.features import Features

LN2 = math.log(2)


class CrossEntropy(Objective):
    """mean(v · cross-entropy) + ridge · ‖θ‖². Unless `weighted`, v is ignored."""

    def __init__(
        self, features: Features, labels: Tensor, classes: int, *, weighted: bool = False, ridge: float = 0.0
    ) -> None:
        self.features = features
        self.labels = labels
        self.classes = classes
        self.weighted = weighted
        self.ridge = ridge
        self.rows = len(labels)
        self._last_fit: Fit | None = None

    def at(self, v: Tensor, theta: Tensor) -> Point:
        # Many methods end a step at the θ from which the next one starts, with only v changed.
        if self._last_fit is None or self._last_fit.theta is not theta:
            self._last_fit = self.fit(theta)
        return _Point(self, v, self._last_fit)

    def fit(self, theta: Tensor) -> "Fit":
        return Fit(self.features, self._blocks, theta)

    def batch(self, rows: Tensor) -> Objective:
        if not self.labels.is_cpu:
            rows = rows.to(self.labels.device, non_blocking=True)
        return Batch(self, rows)

    @cached_property
    def targets(self) -> Tensor:
        """`[classes, n]`: the labels, one-hot."""
        return F.one_hot(self.labels, self.classes).T.contiguous().to(self.features.dtype)

    @cached_property
    def _blocks(self) -> list["_Labels"]:
        pairs = zip(self.features.split(self.labels), self.features.split(self.targets), strict=True)
        return [_Labels(labels, targets) for labels, targets in pairs]


class _Labels:
    """The labels of one block."""

    def __init__(self, labels: Tensor, targets: Tensor) -> None:
        self.targets = targets
        self._places = labels * len(labels) + torch.arange(len(labels), device=labels.device)

    def pick(self, per_class: Tensor) -> Tensor:
        """`[P, classes, n]` → `[P, n]`: each row's entry at its label. `gather` takes three times as long."""
        return per_class.flatten(1).index_select(1, self._places)


class Fit:
    """What follows from θ alone. Tensors with an axis of classes are kept block by block."""

    def __init__(self, features: Features, labels: list[_Labels], theta: Tensor) -> None:
        self.theta = theta
        self._features = features
        self._labels = labels

    @property
    def probabilities(self) -> Tensor:
        """The classes' probabilities, `[P, classes, n]`."""
        return self._features.join(self._probabilities)

    @cached_property
    def losses(self) -> Tensor:
        """`[P, n]`: each row's cross-entropy."""
        _, totals, at_labels = self._softmax
        pairs = zip(totals, at_labels, strict=True)
        return self._features.join([total.squeeze(1).log().sub_(logit, alpha=LN2) for total, logit in pairs])

    def gradient(self, shares: Sequence[Tensor]) -> Tensor:
        """The gradient of the sum of shares · losses."""
        blocks = zip(self._probabilities, shares, self._labels, strict=True)
        return self._pull_back((p - labels.targets).mul_(share) for p, share, labels in blocks)

    def shifts(self, u: Tensor) -> Iterator[Tensor]:
        """How the log-probabilities change along u: X u, less its mean under the probabilities."""
        for change, p in zip(self._logits(u), self._probabilities, strict=True):
            yield change.sub_((change * p).sum(dim=1, keepdim=True))

    def gradient_change(self, shifts: Iterable[Tensor], shares: Sequence[Tensor]) -> Tensor:
        blocks = zip(shifts, self._probabilities, shares, strict=True)
        return self._pull_back((shift * p).mul_(share) for shift, p, share in blocks)

    def loss_changes(self, shifts: Iterable[Tensor]) -> Tensor:
        blocks = zip(shifts, self._labels, strict=True)
        return self._features.join([labels.pick(shift) for shift, labels in blocks]).neg_()

    @cached_property
    def _softmax(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Each block's powers, their totals, and its labels' logits. In base 2, where powers are quickest."""
        powers, totals, at_labels = [], [], []
        for logits, labels in zip(self._logits(self.theta / LN2), self._labels, strict=True):
            at_labels.append(labels.pick(logits.sub_(logits.amax(dim=1, keepdim=True))))
            powers.append(logits.exp2_())
            totals.append(logits.sum(dim=1, keepdim=True))
        return powers, totals, at_labels

    @cached_property
    def _probabilities(self) -> list[Tensor]:
        powers, totals, _ = self._softmax
        return [power.div_(total) for power, total in zip(powers, totals, strict=True)]

    def _logits(self, weights: Tensor) -> Iterator[Tensor]:
        for block in self._features.forward(weights.reshape(-1, self._features.width)):
            yield block.view(len(weights), -1, block.shape[1])

    def _pull_back(self, residuals: Iterable[Tensor]) -> Tensor:
        return self._features.backward(block.flatten(0, 1) for block in residuals).reshape(self.theta.shape)


class _Point(Point):
    def __init__(self, objective: CrossEntropy, v: Tensor, fit: Fit) -> None:
        self._objective = objective
        self._v = v
        self._fit = fit
        self._last_shifts: tuple[Tensor, Iterator[Tensor]] | None = None

    @cached_property
    def value(self) -> Tensor:
        objective, theta, losses = self._objective, self._fit.theta, self._fit.losses
        total = dot(self._v, losses) if objective.weighted else losses.sum(dim=1, keepdim=True)
        return total / objective.rows + objective.ridge * dot(theta, theta)

    @cached_property
    def grad_v(self) -> Tensor:
        return self._fit.losses / self._objective.rows if self._objective.weighted else self._zero_in_v()

    @cached_property
    def grad_theta(self) -> Tensor:
        return self._fit.gradient(self._shares).add_(self._fit.theta, alpha=2 * self._objective.ridge)

    def hvp(self, u: Tensor) -> Tensor:
        change = self._fit.gradient_change(self._shifts(u), self._shares)
        return change.add_(u, alpha=2 * self._objective.ridge)

    def mixed(self, u: Tensor) -> Tensor:
        if not self._objective.weighted:
            return self._zero_in_v()
        return self._fit.loss_changes(self._shifts(u)) / self._objective.rows

    def _shifts(self, u: Tensor) -> Iterator[Tensor]:
        """The fit's shifts along u, which H u and J u share. A block is made just before it is used."""
        if self._last_shifts is not None and self._last_shifts[0] is u:
            source = self._last_shifts[1]
        else:
            source = self._fit.shifts(u)
        now, later = tee(source)
        self._last_shifts = (u, later)
        return now

    @cached_property
    def _shares(self) -> Sequence[Tensor]:
        """`[P, 1, n]` in blocks: each row's part in the mean."""
        objective = self._objective
        weights = self._v if objective.weighted else self._fit.theta.new_ones(1, objective.rows)
        return objective.features.split(weights.unsqueeze(1) / objective.rows)

    def _zero_in_v(self) -> Tensor:
        return self._v.new_zeros(()).expand_as(self._v)
