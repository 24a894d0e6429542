"""The cross-entropy of a minibatch. It is small, so what counts is how few tensor operations it takes.

The layouts are those of `objective.py`, but a pack of one has no axis for the pack, which saves its views.
What every step reads is kept by hand: `cached_property` takes a lock on Python 3.11, and a step feels that.
"""

from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from bisweep.methods import Objective, Point, dot
from bisweep.methods.core.scattered import nothing, scattered
from bisweep.tasks.cleaning.features import Features, Taken


class Whole(Protocol):
    """What a batch needs of the cross-entropy over all rows."""

    features: Features
    weighted: bool
    ridge: float

    @property
    def targets(self) -> Tensor: ...

    def batch(self, rows: Tensor) -> Objective: ...


class Batch(Objective):
    """The `chosen` rows of `whole`."""

    def __init__(self, whole: Whole, chosen: Tensor) -> None:
        self.whole, self.chosen = whole, chosen
        self._taken: Taken | None = None
        self.rows = chosen.shape[0]
        self._targets: Tensor | None = None
        self._last_weights: tuple[Tensor, Tensor] | None = None

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return _BatchPoint(self, v, theta)

    def batch(self, rows: Tensor) -> Objective:
        return self.whole.batch(self.chosen[rows])

    def taken(self) -> Taken:
        """The batch's rows of X, gathered when first used so that they are still in the cache."""
        if self._taken is None:
            self._taken = self.whole.features.take(self.chosen)
        return self._taken

    def targets(self) -> Tensor:
        """The one-hot labels, `[classes, n]`. A Hessian product needs none."""
        if self._targets is None:
            self._targets = self.whole.targets.index_select(1, self.chosen)
        return self._targets

    def weights(self, v: Tensor) -> Tensor:
        """The rows' weights, `[P, 1, n]`. They are kept, since variance reduction uses them twice."""
        if self._last_weights is None or self._last_weights[0] is not v:
            weights = v.index_select(1, self.chosen)
            self._last_weights = v, weights if v.shape[0] == 1 else weights.unsqueeze_(1)
        return self._last_weights[1]


class _BatchPoint(Point):
    _known_logits: Tensor | None = None
    _known_probabilities: Tensor | None = None
    _known_errors: Tensor | None = None
    _known_gradient: Tensor | None = None
    _last_change: tuple[Tensor, Tensor] | None = None

    def __init__(self, batch: Batch, v: Tensor, theta: Tensor) -> None:
        self._batch, self._whole, self._v, self._theta = batch, batch.whole, v, theta
        self._pack = theta.shape[0]
        self._matrix = self._as_matrix(theta)

    @cached_property
    def value(self) -> Tensor:
        losses = self._losses * self._batch.weights(self._v) if self._whole.weighted else self._losses
        ridge = self._whole.ridge * dot(self._theta, self._theta)
        return losses.view(self._pack, -1).mean(dim=1, keepdim=True) + ridge

    @cached_property
    def grad_v(self) -> Tensor:
        return self._onto_v(self._losses) if self._whole.weighted else nothing(self._v)

    @property
    def grad_theta(self) -> Tensor:
        if self._known_gradient is None:
            self._known_gradient = self._pull_back(self._errors(), self._matrix)
        return self._known_gradient

    def hvp(self, u: Tensor) -> Tensor:
        matrix = self._as_matrix(u)
        change = self._change(u, matrix) * (p := self._probabilities())
        return self._pull_back(change.addcmul_(p, change.sum(-2, True), value=-1), matrix)

    def mixed(self, u: Tensor) -> Tensor:
        if not self._whole.weighted:
            return nothing(self._v)
        return self._onto_v((self._change(u) * self._errors()).sum(-2, True))

    def _logits(self) -> Tensor:
        if self._known_logits is None:
            self._known_logits = self._times_rows(self._matrix)
        return self._known_logits

    def _probabilities(self) -> Tensor:
        if self._known_probabilities is None:
            self._known_probabilities = self._logits().softmax(-2)
        return self._known_probabilities

    def _errors(self) -> Tensor:
        if self._known_errors is None:
            self._known_errors = self._probabilities() - self._batch.targets()
        return self._known_errors

    @cached_property
    def _losses(self) -> Tensor:
        return self._logits().log_softmax(-2).mul_(self._batch.targets()).sum(-2, True).neg_()

    def _change(self, u: Tensor, matrix: Tensor | None = None) -> Tensor:
        """The change of the logits along u, which H u and J u share."""
        if self._last_change is None or self._last_change[0] is not u:
            matrix = self._as_matrix(u) if matrix is None else matrix
            if self._known_logits is None and self._pack == 1:  # too thin a product to run well alone
                self._known_logits, change = self._times_rows(torch.cat([self._matrix, matrix])).chunk(2)
            else:
                change = self._times_rows(matrix)
            self._last_change = (u, change)
        return self._last_change[1]

    def _as_matrix(self, flat: Tensor) -> Tensor:
        return flat.reshape(-1, self._whole.features.width)

    def _times_rows(self, matrix: Tensor) -> Tensor:
        product = self._batch.taken().forward(matrix)
        return product if self._pack == 1 else product.view(self._pack, -1, self._batch.rows)

    def _pull_back(self, residuals: Tensor, ridged: Tensor) -> Tensor:
        """mean(weight · residual · x) + 2 · ridge · `ridged`."""
        batch, whole = self._batch, self._whole
        if whole.weighted:
            residuals = residuals * batch.weights(self._v)
        if self._pack > 1:
            residuals = residuals.view(-1, batch.rows)
        return batch.taken().backward(residuals, 1 / batch.rows, ridged, 2 * whole.ridge).view(self._pack, -1)

    def _onto_v(self, per_row: Tensor) -> Tensor:
        per_row = per_row if self._pack == 1 else per_row.squeeze(1)
        return scattered(self._v, self._batch.chosen, per_row / self._batch.rows)
