"""From class scores to the chance that a label is wrong, where mistakes depend on the true class.

A row's true class k has probability p(k | x), and is written down as j with probability T[k, j]. Trusted
rows show k, and doubtful rows j. One penalised likelihood over both fits T and the map from scores to p;
then P(k | x, j) ∝ p(k | x) · T[k, j]. Labels are -1 where they are unknown.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bisweep.labels.scoring.models import sample

#: Rows times classes that the fit looks at, of each kind of row.
FIT_CELLS, FEWEST_FIT_ROWS = 200_000, 10_000
LBFGS = partial(torch.optim.LBFGS, max_iter=80, history_size=20, tolerance_change=1e-3)
USUAL_SHARPNESS = 4.0
#: The doubtful rows fit a blunt model with few slips about as well as a sharp one with many. The trusted
#: rows tell the two apart, so each counts this many times; and a tie goes to the sharp one.
TRUSTED_WEIGHT, TIE_WEIGHT = 3, 2
#: A share of rows is harder than their scores suggest, and has logits this many times smaller.
HARD_SHARE, HARD_SOFTENING = 0.1, 2.5
#: A class with an eighth of the mean number of rows has this weight, and too few to show its slips.
RARE = 0.25


def minimise(loss: Callable[[], Tensor], parameters: Sequence[Tensor]) -> float:
    """Move the parameters in place, and return the loss that they reach."""
    optimiser = LBFGS([tensor.requires_grad_() for tensor in parameters], line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        (total := loss()).backward()
        return total

    optimiser.step(evaluate)
    for tensor in parameters:
        tensor.requires_grad_(False)
    return float(loss())


def refit(start: Tensor, truth: Tensor, own: list, signed: list) -> tuple[Tensor, float, float]:
    """Fit softmax(power · start + weighted scores) to `truth`. Return it, the nats gained, and the power.

    The weights of the `own` scores are squares, since a model cannot count against itself.
    """
    logits, rows = torch.stack([start.float(), *signed, *own], dim=2), truth >= 0
    changes, roots = torch.zeros(1 + len(signed)), torch.full((len(own),), 0.3)
    known, bias, deviation = logits[rows], torch.zeros(start.shape[1]), 0.5 if signed else 1.0

    def blend(logits: Tensor) -> Tensor:
        return logits[..., 0] + logits @ torch.cat([deviation * changes, roots.square()]) + 0.3 * bias

    def loss() -> Tensor:
        penalty = changes.square().sum() + (roots.square().sum() / 4) ** 2 + bias.square().sum()
        return cross_entropy(blend(known), truth[rows], reduction="sum") + penalty / 2

    gain = float(cross_entropy(known[..., 0], truth[rows], reduction="sum"))
    gain -= minimise(loss, [changes, roots, bias] if own or signed else [changes])
    return blend(logits).double().softmax(dim=1), gain, 1 + deviation * float(changes[0])


class NoiseModel:
    def __init__(self, scores: list[Tensor], given: Tensor, truth: Tensor, seed: int, slips: bool) -> None:
        """Fit to each model's held-out scores, `[n, classes]`, and to the given and the true labels."""
        models, classes = len(scores), scores[0].shape[1]
        #: `[models, classes, n]`: with rows last, a softmax over few classes vectorises.
        self.scores, self.off_diagonal = torch.stack([tensor.T for tensor in scores]), 1 - torch.eye(classes)
        counts = (truth.where(truth >= 0, given) + 1).bincount(minlength=classes + 1)[1:] + 1.0
        self.base_rates = (counts / counts.sum()).log()[:, None]
        # Few slips end in a class that is seldom written. Else one stray label would argue that none happen.
        destination_prior = (2 * counts / counts.mean()).clamp(max=1) * self.off_diagonal
        self.destinations = (slips * destination_prior / destination_prior.sum(dim=1)[:, None] + 1e-30).log()

        # Calibration: how far to trust each model, and corrections by class.
        self.sharpness, self.trust, self.hard = torch.zeros(()), torch.zeros(models), torch.zeros(())
        self.mixing, self.bias = torch.zeros(classes, classes), torch.zeros(classes, 1)
        #: Trusted rows from elsewhere need not have the doubtful rows' class shares.
        self.shift = torch.zeros(classes, 1)

        most = max(FIT_CELLS // classes, FEWEST_FIT_ROWS)
        kinds = (mask.nonzero()[:, 0] for mask in (truth >= 0, given >= 0))
        sure, unsure = (rows[sample(len(rows), most, seed)] for rows in kinds)
        of_sure, of_unsure = self.scores[..., sure], self.scores[..., unsure]

        # T: the log odds of a slip, and departures from them by true class and by pair. They start from
        # the plain confusion of scores with labels, since from a uniform T no pair would stand out.
        pairs = of_unsure.mean(dim=0).argmax(dim=0) * classes + given[unsure]
        confusion = pairs.bincount(minlength=classes**2).reshape(classes, classes) + 1.0
        odds = (confusion / confusion.diagonal()[:, None]).log() + math.log(classes - 1)
        self.slip, self.by_class = odds[self.off_diagonal > 0].median().clamp(max=0), torch.zeros(classes, 1)
        self.by_pair = (odds - self.slip).clamp(min=0) * (destination_prior * destination_prior.T >= RARE)

        def loss() -> Tensor:
            # A row with both labels may have been picked for its given one, so that is conditioned on.
            joint = self._joint(self._probabilities(of_sure, self.shift * (given[sure] >= 0)), given[sure])
            trusted = (joint.gather(0, truth[sure][None]) / joint.sum(dim=0)).log().sum()
            prior = self._probabilities(of_unsure, self.shift)
            doubtful = self._joint(prior, given[unsure]).sum(dim=0).log().sum()
            bluntness = (1.02 - prior.square().sum(dim=0).mean()).log()
            normal = [self.sharpness, self.trust / 2, self.mixing, self.bias, self.hard * 2, self.shift]
            normal += [(self.slip + 2.5) / 1.3, self.by_class]
            # Most pairs of classes slip alike, but a few stand out.
            penalty = sum(part.square().sum() for part in normal) / 2 + (self.by_pair**2 / 0.3).log1p().sum()
            self.misfit = penalty - doubtful - TRUSTED_WEIGHT * trusted
            return self.misfit + TIE_WEIGHT * bluntness

        calibration = [self.sharpness, self.trust, self.mixing, self.bias, self.hard, self.shift]
        minimise(loss, [*calibration, self.slip, self.by_class, self.by_pair])

    def transition(self) -> Tensor:
        odds = self.slip + self.destinations + 0.3 * self.by_class + self.by_pair
        return (odds * self.off_diagonal).softmax(dim=1)

    def prior(self, as_trusted: bool = False) -> Tensor:
        """p(k | x), `[n, classes]`, with the class shares of the doubtful rows or of the trusted ones."""
        return self._probabilities(self.scores, 0.0 if as_trusted else self.shift).T.double()

    def posterior(self, given: Tensor) -> Tensor:
        """P(k | x, given label), `[n, classes]`."""
        joint = self._joint(self.prior().T, given).T
        return joint / joint.sum(dim=1, keepdim=True)

    def _joint(self, prior: Tensor, given: Tensor) -> Tensor:
        return prior * self.transition().index_select(1, given.clamp(min=0)).where(given >= 0, 1) + 1e-30

    def _probabilities(self, scores: Tensor, shift: Tensor | float) -> Tensor:
        blend = torch.tensordot(self.trust.softmax(dim=0), scores, dims=1)
        blend = blend + 0.1 * (self.mixing @ blend) + 0.5 * self.bias
        logits = USUAL_SHARPNESS * self.sharpness.clamp(max=5).exp() * blend + self.base_rates + shift
        hard = torch.sigmoid(self.hard + math.log(HARD_SHARE / (1 - HARD_SHARE)))
        return (1 - hard) * logits.softmax(dim=0) + hard * (logits / HARD_SOFTENING).softmax(dim=0) + 1e-20
