"""Cross-entropy of a linear classifier, with every derivative in closed form.

Logits and their kin are `[P, classes, n]`, and θ is a flattened `[classes, d + 1]` with the bias last.
"""

import math
from collections.abc import Iterable, Iterator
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
        self,
        features: Features,
        labels: Tensor,
        classes: int,
        *,
        weighted: bool = False,
        ridge: float = 0.0,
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
        return Fit(self.features, self.labels, self.classes, theta)

    def batch(self, rows: Tensor) -> Objective:
        rows = rows.to(self.labels.device, non_blocking=True)
        return Batch(self.features.take(rows), rows, self._targets, self.weighted, self.ridge)

    @cached_property
    def _targets(self) -> Tensor:
        return F.one_hot(self.labels, self.classes).T.contiguous().to(self.features.dtype)


class Fit:
    """What follows from θ alone. Tensors with an axis of classes are kept block by block."""

    def __init__(self, features: Features, labels: Tensor, classes: int, theta: Tensor) -> None:
        self.theta = theta
        self._features = features
        self._classes = classes
        self._labels = labels.expand(len(theta), 1, -1)

    @property
    def probabilities(self) -> Tensor:
        """`[P, classes, n]`."""
        return torch.cat(self._probabilities, dim=2)

    @property
    def losses(self) -> Tensor:
        """`[P, n]`: each row's cross-entropy."""
        return self._softmax[2]

    def gradient(self, shares: Tensor) -> Tensor:
        """Of the sum of shares · losses."""
        blocks = zip(self._probabilities, self._split(shares), self._split(self._labels), strict=True)
        return self._pull_back((p * share).scatter_add_(1, label, -share) for p, share, label in blocks)

    def shifts(self, u: Tensor) -> Iterator[Tensor]:
        """How the log-probabilities change along u: X u, less its mean under the probabilities."""
        for change, p in zip(self._logits(u), self._probabilities, strict=True):
            yield change.sub_((change * p).sum(dim=1, keepdim=True))

    def gradient_change(self, shifts: Iterable[Tensor], shares: Tensor) -> Tensor:
        blocks = zip(shifts, self._probabilities, self._split(shares), strict=True)
        return self._pull_back((shift * p).mul_(share) for shift, p, share in blocks)

    def loss_changes(self, shifts: Iterable[Tensor]) -> Tensor:
        blocks = zip(shifts, self._split(self._labels), strict=True)
        return torch.cat([shift.gather(1, label) for shift, label in blocks], dim=2).squeeze(1).neg_()

    @cached_property
    def _softmax(self) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Each block's powers and their totals, and the losses. In base 2, where powers are quickest."""
        powers, totals, losses = [], [], []
        for logits, label in zip(self._logits(self.theta / LN2), self._split(self._labels), strict=True):
            at_label = logits.sub_(logits.amax(dim=1, keepdim=True)).gather(1, label)
            powers.append(logits.exp2_())
            totals.append(logits.sum(dim=1, keepdim=True))
            losses.append(totals[-1].log().sub_(at_label, alpha=LN2))
        return powers, totals, torch.cat(losses, dim=2).squeeze(1)

    @cached_property
    def _probabilities(self) -> list[Tensor]:
        powers, totals, _ = self._softmax
        return [power.div_(total) for power, total in zip(powers, totals, strict=True)]

    def _logits(self, weights: Tensor) -> Iterator[Tensor]:
        for block in self._features.forward(weights.reshape(-1, self._features.width)):
            yield block.view(len(weights), self._classes, -1)

    def _pull_back(self, residuals: Iterable[Tensor]) -> Tensor:
        return self._features.backward(block.flatten(0, 1) for block in residuals).reshape(self.theta.shape)

    def _split(self, per_row: Tensor) -> list[Tensor]:
        return [per_row[..., block] for block in self._features.blocks]


class _Point(Point):
    def __init__(self, objective: CrossEntropy, v: Tensor, fit: Fit) -> None:
        self._objective = objective
        self._v = v
        self._fit = fit
        self._last_shifts: tuple[Tensor, Iterator[Tensor]] | None = None

    @cached_property
    def value(self) -> Tensor:
        theta = self._fit.theta
        return dot(self._shares.squeeze(1), self._fit.losses) + self._objective.ridge * dot(theta, theta)

    @cached_property
    def grad_v(self) -> Tensor:
        return self._fit.losses / self._objective.rows if self._objective.weighted else self._zero_in_v()

    @cached_property
    def grad_theta(self) -> Tensor:
        return self._fit.gradient(self._shares).add_(self._fit.theta, alpha=2 * self._objective.ridge)

    def hvp(self, u: Tensor) -> Tensor:
        return self._fit.gradient_change(self._shifts(u), self._shares).add_(
            u, alpha=2 * self._objective.ridge
        )

    def mixed(self, u: Tensor) -> Tensor:
        if not self._objective.weighted:
            return self._zero_in_v()
        return self._fit.loss_changes(self._shifts(u)) / self._objective.rows

    def _shifts(self, u: Tensor) -> Iterator[Tensor]:
        """H u and J u share these. Each block is made when first needed, so that it is used while cached."""
        if self._last_shifts is not None and self._last_shifts[0] is u:
            source = self._last_shifts[1]
        else:
            source = self._fit.shifts(u)
        now, later = tee(source)
        self._last_shifts = (u, later)
        return now

    @cached_property
    def _shares(self) -> Tensor:
        """`[P, 1, n]`: each row's part in the mean."""
        objective, theta = self._objective, self._fit.theta
        if not objective.weighted:
            return theta.new_full((1, 1, 1), 1 / objective.rows).expand(len(theta), 1, objective.rows)
        return self._v.unsqueeze(1) / objective.rows

    def _zero_in_v(self) -> Tensor:
        return self._v.new_zeros(()).expand_as(self._v)
