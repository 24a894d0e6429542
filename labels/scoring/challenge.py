"""The trusted rows' test of what the doubtful rows teach."""

from typing import NamedTuple

import torch
from torch import Tensor

from bisweep.labels.scoring.noise import minimise, standardise


class Challenge(NamedTuple):
    #: How much likelier, in nats, the trusted labels become if the probabilities may be made surer.
    surer: float
    #: The power to which they are then raised.
    power: float
    #: How much likelier again, if models that learnt from the trusted rows alone may have a say.
    different: float
    #: `[n, classes]`: the probabilities after both changes.
    corrected: Tensor


def challenge(taught: Tensor, own: Tensor, trusted: Tensor, truth: Tensor) -> Challenge:
    """`taught` `[n, classes]` are probabilities; `own` `[n, classes, models]` the trusted rows' scores."""
    voices = torch.cat([(taught + 1e-3).log()[..., None], standardise(own)], dim=2)
    checked, bias = voices[trusted], torch.zeros(taught.shape[1])
    # The weights are squares, since a model cannot count against itself.
    roots = torch.tensor([1.0] + [0.0] * own.shape[2])

    def logits(rows: Tensor) -> Tensor:
        return rows @ roots.square() + 0.3 * bias

    def loss() -> Tensor:
        prior = (roots[0] ** 2 - 1) ** 2 + (roots[1:].square().sum() / 4) ** 2 + bias.square().sum()
        return torch.nn.functional.cross_entropy(logits(checked), truth, reduction="sum") + prior / 2

    # A root of zero has no slope, so the first fit leaves the trusted rows' models out.
    as_taught, sharpened = float(loss()), minimise(loss, [roots])
    power = float(roots[0] ** 2)
    surer = (as_taught - sharpened) * (power > 1)
    roots[1:] = 0.3
    different = as_taught - surer - minimise(loss, [roots, bias])
    return Challenge(surer, power, different, logits(voices).softmax(dim=1).double())


def error_rate(guesses: Tensor, truth: Tensor, class_shares: Tensor) -> tuple[float, float]:
    """How often the guesses would miss in a table with these class shares, and the standard error of that."""
    weights = class_shares[truth] / truth.bincount()[truth]
    weights /= weights.sum()
    rows = 1 / float(weights.square().sum())
    error = (rows * float(weights[guesses != truth].sum()) + 1) / (rows + 2)
    return error, (error * (1 - error) / rows) ** 0.5
