"""The cleaning tasks' controls: the same model and ridge, fitted with no bilevel method."""

from collections.abc import Callable

import torch
from torch import Tensor

from bisweep.errors import UnknownName
from bisweep.tasks.base import Learner, Pack
from bisweep.tasks.cleaning.data import Prepared
from bisweep.tasks.cleaning.objective import CrossEntropy
from bisweep.tasks.cleaning.spectrum import WIDEST_WHITENED, Spectrum
from bisweep.tasks.reference_fit import ReferenceLearner


def control(pack: Pack, name: str, prepared: Prepared, ridge: float) -> Learner:
    """Fits validation 1 together with the training rows that the control keeps."""
    train, trusted = prepared.loss("train", weighted=True), prepared.loss("validation1")
    labels, true_labels = prepared.splits.train.labels, prepared.splits.true_labels
    kept_by = {"no_cleaning": torch.ones_like(labels), "validation_only": torch.zeros_like(labels)}
    if true_labels is not None:
        kept_by["clean_labels"] = labels == true_labels
    if name not in kept_by:
        raise UnknownName("control", name, kept_by)

    rows = int(kept_by[name].sum()) + trusted.rows
    parts = [trusted, train] if rows > trusted.rows else [trusted]
    v = kept_by[name].to(pack.device, train.features.dtype).unsqueeze(0)

    def loss(theta: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = ridge * theta.square().sum(), 2 * ridge * theta
        for part in parts:
            point, share = part.at(v, theta), part.rows / rows
            value, gradient = value + share * point.value, gradient + share * point.grad_theta
        return value, gradient

    theta0 = v.new_zeros(train.classes, train.features.width)
    return ReferenceLearner(pack, loss, theta0, rows, _whitening(trusted, ridge))


def _whitening(loss: CrossEntropy, ridge: float) -> Callable[[Tensor], Tensor]:
    """The inverse square root of the Hessian, were each class's variance p(1 − p) the same on all rows."""
    features = loss.features
    if features.width > WIDEST_WHITENED:
        return torch.clone
    identity = torch.eye(features.width, dtype=features.dtype, device=features.device)
    spectrum = Spectrum.of(features.backward(features.forward(identity)) / loss.rows)
    curvatures = 0.3 / loss.classes * spectrum.values + 2 * ridge
    root = (spectrum.vectors * curvatures.rsqrt()) @ spectrum.vectors.T
    return lambda theta: (theta.view(loss.classes, -1) @ root).view_as(theta)
