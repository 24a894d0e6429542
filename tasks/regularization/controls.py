"""The pretrained start of learnable regularisation, and its two controls."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bisweep.methods import dot, setting
from bisweep.tasks.base import Learner, Pack
from bisweep.tasks.reference_fit import ReferenceFit, ReferenceLearner
from bisweep.tasks.regularization.objective import SparseCrossEntropy
from bisweep.tasks.regularization.sparse import SparseRows

#: Where the validation 2 loss of plain training is least.
PRETRAINING_STEPS = 200


def pretrain(train: SparseRows, classes: int) -> Tensor:
    """θ₀, `[features, classes]`: heavy-ball steps from zero on the cross-entropy alone."""
    loss, no_v = SparseCrossEntropy(train), torch.zeros(1, 0)
    theta, velocity = train.x.entries.new_zeros(2, 1, train.x.width * classes)
    for _ in range(PRETRAINING_STEPS):
        velocity = loss.at(no_v, theta).grad_theta.add(velocity, alpha=0.9)
        theta = theta.add(velocity, alpha=-100)
    return theta.reshape(-1, classes)


@dataclass(frozen=True)
class NoRegularization(ReferenceFit):
    """The start that every method is given, as it is."""

    iterations: int = setting(0, "the start is not fitted further", at_least=0, at_most=0)

    def learner(self, pack: Pack, train: SparseRows, validation1: SparseRows, theta0: Tensor) -> Learner:
        def loss(theta: Tensor) -> tuple[Tensor, Tensor]:
            point = SparseCrossEntropy(train).at(theta.new_zeros(1, 0), theta)
            return point.value, point.grad_theta

        return ReferenceLearner(pack, loss, theta0, len(train))


@dataclass(frozen=True)
class LogisticRegression(ReferenceFit):
    """One ridge for all features, fitted on train and validation 1 together."""

    ridge: float = setting(3e-7, "the loss gains ½ · ridge · ‖θ‖²", at_least=0)

    def learner(self, pack: Pack, train: SparseRows, validation1: SparseRows, theta0: Tensor) -> Learner:
        rows, no_v = len(train) + len(validation1), theta0.new_zeros(1, 0)

        def loss(theta: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = self.ridge / 2 * dot(theta, theta), self.ridge * theta
            for half in (train, validation1):
                point, share = SparseCrossEntropy(half).at(no_v, theta), len(half) / rows
                value, gradient = value + share * point.value, gradient.add(point.grad_theta, alpha=share)
            return value, gradient

        return ReferenceLearner(pack, loss, theta0, rows)
