"""f and g of learnable regularisation, in closed form. A row's θ is `[features, classes]`, flattened."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bisweep.methods import Objective, Point, Problem
from bisweep.tasks.regularization.sparse import SparseRows


def regularization_problem(train: SparseRows, validation1: SparseRows, copies: Tensor) -> Problem:
    """f = cross-entropy on validation 1; g = cross-entropy on train + ½·mean(θ² · exp(v)).

    Column j stands for `copies[j]` identical features, and holds √copies times their x, θ and v. The mean
    is over all the features that are stood for.
    """
    ridge = Ridge.of(copies.to(train.device))
    return Problem(outer=SparseCrossEntropy(validation1), inner=SparseCrossEntropy(train, ridge))


@dataclass(frozen=True)
class Ridge:
    #: Turns a column's v into that of each feature that it stands for.
    v_scale: Tensor
    features: int

    @staticmethod
    def of(copies: Tensor) -> "Ridge":
        return Ridge(copies.rsqrt(), int(copies.sum()))

    def strengths(self, v: Tensor, classes: int) -> Tensor:
        """`[P, columns]`: the second derivative in each column's weights."""
        return (v * self.v_scale).exp_().div_(self.features * classes)


class SparseCrossEntropy(Objective):
    """The mean cross-entropy of a linear classifier with no bias, plus the learned ridge if one is given."""

    def __init__(self, data: SparseRows, ridge: Ridge | None = None) -> None:
        self.data = data
        self.ridge = ridge
        self.rows = len(data)

    def at(self, v: Tensor, theta: Tensor) -> Point:
        if self.ridge is None:
            return _LossPoint(self.data, v, theta)
        return _RidgePoint(self.data, v, theta, self.ridge)

    def batch(self, rows: Tensor) -> Objective:
        return SparseCrossEntropy(self.data.batch(rows), self.ridge)


class _LossPoint(Point):
    def __init__(self, data: SparseRows, v: Tensor, theta: Tensor) -> None:
        self._data = data
        self._v = v
        self._theta = self._by_feature(theta)

    @cached_property
    def value(self) -> Tensor:
        return self._loss()

    @cached_property
    def grad_v(self) -> Tensor:
        return torch.zeros_like(self._v)

    @cached_property
    def grad_theta(self) -> Tensor:
        return self._loss_gradient().flatten(1)

    def hvp(self, u: Tensor) -> Tensor:
        return self._loss_hvp(u).flatten(1)

    def mixed(self, u: Tensor) -> Tensor:
        return self.grad_v

    def _by_feature(self, flat: Tensor) -> Tensor:
        return flat.reshape(len(flat), self._data.x.width, -1)

    @cached_property
    def _log_probabilities(self) -> Tensor:
        return self._data.x.times(self._theta).log_softmax(dim=2)

    @cached_property
    def _probabilities(self) -> Tensor:
        return self._log_probabilities.exp()

    @property
    def _labels(self) -> Tensor:
        return self._data.labels.view(1, -1, 1).expand(len(self._theta), -1, 1)

    def _loss(self) -> Tensor:
        return -self._log_probabilities.gather(2, self._labels).mean(dim=1)

    def _loss_gradient(self) -> Tensor:
        p, labels = self._probabilities, self._labels
        residual = p.scatter(2, labels, p.gather(2, labels) - 1)
        return self._data.transposed.times(residual.div_(len(self._data)))

    def _loss_hvp(self, u: Tensor) -> Tensor:
        p = self._probabilities
        change = self._data.x.times(self._by_feature(u)).mul_(p)
        change.addcmul_(p, change.sum(dim=2, keepdim=True), value=-1)
        return self._data.transposed.times(change.div_(len(self._data)))


class _RidgePoint(_LossPoint):
    """A point of g. The ridge adds one pass over θ, and no temporary of θ's size but in `mixed`."""

    def __init__(self, data: SparseRows, v: Tensor, theta: Tensor, ridge: Ridge) -> None:
        super().__init__(data, v, theta)
        self._ridge = ridge

    @cached_property
    def value(self) -> Tensor:
        return self._loss() + self._penalties.sum(dim=1, keepdim=True)

    @cached_property
    def grad_v(self) -> Tensor:
        return self._penalties * self._ridge.v_scale

    @cached_property
    def grad_theta(self) -> Tensor:
        return self._loss_gradient().addcmul_(self._strengths.unsqueeze(2), self._theta).flatten(1)

    def hvp(self, u: Tensor) -> Tensor:
        return self._loss_hvp(u).addcmul_(self._strengths.unsqueeze(2), self._by_feature(u)).flatten(1)

    def mixed(self, u: Tensor) -> Tensor:
        return (self._theta * self._by_feature(u)).sum(dim=2) * self._strengths * self._ridge.v_scale

    @cached_property
    def _strengths(self) -> Tensor:
        return self._ridge.strengths(self._v, self._theta.shape[2])

    @cached_property
    def _penalties(self) -> Tensor:
        return torch.linalg.vector_norm(self._theta, dim=2).square_().mul_(self._strengths).mul_(0.5)
