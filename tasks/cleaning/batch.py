"""The cross-entropy of a minibatch. It is small, so what counts is how few tensor operations it takes.

The layouts are those of `objective.py`.
"""

from functools import cached_property

import torch
from torch import Tensor

from bisweep.methods import Objective, Point, dot
from bisweep.methods.core.scattered import nothing, scattered
from bisweep.tasks.cleaning.features import added_product, times_transposed


class Batch(Objective):
    """`x` is `[n, d + 1]`: the `chosen` rows. `all_targets` are one-hot, with a column for every row."""

    def __init__(self, x: Tensor, chosen: Tensor, all_targets: Tensor, weighted: bool, ridge: float) -> None:
        self.x, self.chosen, self.weighted, self.ridge = x, chosen, weighted, ridge
        self.rows, self.width = x.shape
        self._all_targets = all_targets
        self._last_weights: tuple[Tensor, Tensor] | None = None

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return _BatchPoint(self, v, theta)

    def batch(self, rows: Tensor) -> Objective:
        return Batch(self.x[rows], self.chosen[rows], self._all_targets, self.weighted, self.ridge)

    @cached_property
    def targets(self) -> Tensor:
        """`[classes, n]`. A Hessian product needs none."""
        return self._all_targets.index_select(1, self.chosen)

    def weights(self, v: Tensor) -> Tensor:
        """`[P, 1, n]`. Variance reduction takes one batch at two θ, and mostly at one v."""
        if self._last_weights is None or self._last_weights[0] is not v:
            self._last_weights = v, v.index_select(1, self.chosen).unsqueeze_(1)
        return self._last_weights[1]


class _BatchPoint(Point):
    def __init__(self, batch: Batch, v: Tensor, theta: Tensor) -> None:
        self._batch, self._v, self._theta = batch, v, theta
        self._known_logits: Tensor | None = None
        self._known_probabilities: Tensor | None = None
        self._weights = batch.weights(v) if batch.weighted else None
        self._last_change: tuple[Tensor, Tensor] | None = None

    @cached_property
    def value(self) -> Tensor:
        losses = self._losses if self._weights is None else self._losses * self._weights.squeeze(1)
        return losses.mean(dim=1, keepdim=True) + self._batch.ridge * dot(self._theta, self._theta)

    @cached_property
    def grad_v(self) -> Tensor:
        return nothing(self._v) if self._weights is None else self._onto_v(self._losses)

    @cached_property
    def grad_theta(self) -> Tensor:
        return self._pull_back(self._probabilities - self._batch.targets, self._theta)

    def hvp(self, u: Tensor) -> Tensor:
        change = self._change(u) * (p := self._probabilities)
        return self._pull_back(change.addcmul_(p, change.sum(1, True), value=-1), u)

    def mixed(self, u: Tensor) -> Tensor:
        if self._weights is None:
            return nothing(self._v)
        return self._onto_v((self._change(u) * (self._probabilities - self._batch.targets)).sum(dim=1))

    @property
    def _logits(self) -> Tensor:
        if self._known_logits is None:
            self._known_logits = self._times_rows(self._theta)
        return self._known_logits

    @property
    def _probabilities(self) -> Tensor:
        # Kept by hand, since `cached_property` takes a lock on Python 3.11, which so small a step feels.
        if self._known_probabilities is None:
            self._known_probabilities = self._logits.softmax(1)
        return self._known_probabilities

    @cached_property
    def _losses(self) -> Tensor:
        return self._logits.log_softmax(dim=1).mul_(self._batch.targets).sum(dim=1).neg_()

    def _change(self, u: Tensor) -> Tensor:
        """Of the logits along u, which H u and J u share."""
        if self._last_change is None or self._last_change[0] is not u:
            if self._known_logits is None and u.shape[0] == 1:  # too thin a product to run well alone
                self._known_logits, change = self._times_rows(torch.cat([self._theta, u])).chunk(2)
            else:
                change = self._times_rows(u)
            self._last_change = (u, change)
        return self._last_change[1]

    def _times_rows(self, flat: Tensor) -> Tensor:
        batch = self._batch
        return times_transposed(flat.reshape(-1, batch.width), batch.x).view(flat.shape[0], -1, batch.rows)

    def _pull_back(self, residuals: Tensor, ridged: Tensor) -> Tensor:
        """mean(weight · residual · x) + 2 · ridge · `ridged`. It overwrites `residuals`."""
        x, rows, width = self._batch.x, self._batch.rows, self._batch.width
        if self._weights is not None:
            residuals.mul_(self._weights)
        start, residuals = ridged.reshape(-1, width), residuals.view(-1, rows)
        return added_product(start, residuals, x, 2 * self._batch.ridge, 1 / rows).view_as(ridged)

    def _onto_v(self, per_row: Tensor) -> Tensor:
        return scattered(self._v, self._batch.chosen, per_row / self._batch.rows)
