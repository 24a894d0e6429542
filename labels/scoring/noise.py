"""From class scores to the chance that a label is wrong, where mistakes depend on the true class.

A row's true class k has probability p(k | x), and is written down as j with probability T[k, j]. Trusted
rows show k, and doubtful rows j. One penalised likelihood over both fits T and the map from scores to p;
then P(k | x, j) ∝ p(k | x) · T[k, j].
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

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
#: At 1, labels that are guessed from the row alone would fit any table as well as true ones.
MOST_LEAN = 0.6
#: A class with an eighth of the mean number of rows has this appeal, and too few to show where it slips.
RARE = 0.25


def minimise(loss: Callable[[], Tensor], parameters: Sequence[Tensor]) -> float:
    """Moves the parameters in place, and returns the loss that they reach."""
    optimiser = LBFGS([each.requires_grad_() for each in parameters], line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        (total := loss()).backward()
        return total

    optimiser.step(evaluate)
    for each in parameters:
        each.requires_grad_(False)
    return float(loss())


def standardise(scores: Tensor) -> Tensor:
    centred = scores - scores.mean(dim=0)
    return centred / centred.std(dim=(0, 1)).clamp(min=1e-6)


class NoiseModel:
    def __init__(self, scores: Tensor, labels: Tensor, trusted: Tensor, seed: int) -> None:
        """Fit to held-out `scores` `[n, classes, models]`, `labels` `[n]` (or -1) and the mask `trusted`."""
        _, classes, models = scores.shape
        #: `[models, classes, n]`: with rows last, a softmax over few classes vectorises.
        self.scores = standardise(scores).permute(2, 1, 0).contiguous()
        self.off_diagonal = 1 - torch.eye(classes)
        counts = labels[labels >= 0].bincount(minlength=classes) + 1.0
        self.base_rates = (counts / counts.sum()).log()
        # Few slips end in a class that is seldom written. Else one stray label would argue that none happen.
        appeal = (2 * counts / counts.mean()).clamp(max=1) * self.off_diagonal
        self.destinations = (appeal / appeal.sum(dim=1, keepdim=True) + 1e-30).log()

        # Calibration: how far to trust each model, and corrections by class.
        self.sharpness, self.trust, self.hard = torch.zeros(()), torch.zeros(models), torch.zeros(())
        self.mixing, self.bias = torch.zeros(classes, classes), torch.zeros(classes)
        #: The trusted rows need not have the doubtful rows' class shares.
        self.shift = torch.zeros(classes)
        #: See `sharpen`.
        self.power, self.lean = 1.0, torch.tensor(-math.inf)

        most = max(FIT_CELLS // classes, FEWEST_FIT_ROWS)
        kinds = (mask.nonzero()[:, 0] for mask in (trusted, ~trusted & (labels >= 0)))
        sure, self.unsure = (rows[sample(len(rows), most, seed)] for rows in kinds)
        of_sure, of_unsure = self.scores[..., sure], self.scores[..., self.unsure]
        self.given = labels[self.unsure]

        # T: the log odds of a slip, and departures from them by true class and by pair. They start from
        # the plain confusion of scores with labels, since from a uniform T no pair would stand out.
        pairs = of_unsure.mean(dim=0).argmax(dim=0) * classes + self.given
        confusion = pairs.bincount(minlength=classes**2).reshape(classes, classes) + 1.0
        odds = (confusion / confusion.diagonal()[:, None]).log() + math.log(classes - 1)
        self.slip, self.by_class = odds[self.off_diagonal > 0].median().clamp(max=0), torch.zeros(classes, 1)
        self.by_pair = (odds - self.slip).clamp(min=0) * (appeal * appeal.T >= RARE)

        def loss() -> Tensor:
            truth = self._probabilities(of_sure, 0.0).gather(0, labels[sure][None])
            prior = self._probabilities(of_unsure, self.shift)
            bluntness = (1.02 - prior.square().sum(dim=0).mean()).log()
            return self._loss(prior) - TRUSTED_WEIGHT * truth.log().sum() + TIE_WEIGHT * bluntness

        calibration = [self.sharpness, self.trust, self.mixing, self.bias, self.hard, self.shift]
        minimise(loss, [*calibration, self.slip, self.by_class, self.by_pair])

    def sharpen(self, power: float) -> None:
        """Raise p to a power, and put the labels' extra scatter down to slips.

        People slip towards what a row looks like, so these may lean that way: a row's own T[k, j] is in
        proportion to T[k, j] · p(j | x)^lean.
        """
        self.power, self.lean = power, torch.zeros(())
        prior = self.prior().T[:, self.unsure]
        minimise(lambda: self._loss(prior), [self.slip, self.by_class, self.by_pair, self.lean])

    def transition(self) -> Tensor:
        odds = self.slip + self.destinations + 0.3 * self.by_class + self.by_pair
        return (odds * self.off_diagonal).softmax(dim=1)

    def prior(self, as_trusted: bool = False) -> Tensor:
        """p(k | x), `[n, classes]`, with the class shares of the doubtful rows or of the trusted ones."""
        probabilities = self._probabilities(self.scores, 0.0 if as_trusted else self.shift)
        return (self.power * probabilities.log()).softmax(dim=0).T

    def posterior(self, given: Tensor) -> Tensor:
        """P(k | x, given label), `[n, classes]`. A label of -1 says nothing."""
        prior = self.prior().T
        joint = torch.where(given >= 0, self._joint(prior, given.clamp(min=0)), prior).T.double()
        return joint / joint.sum(dim=1, keepdim=True)

    def _joint(self, prior: Tensor, given: Tensor) -> Tensor:
        transition = self.transition()
        written = transition.index_select(1, given)
        if self.lean.isfinite():
            looks = (prior + 0.01) ** (MOST_LEAN * self.lean.sigmoid())
            written = written * looks.gather(0, given[None]) / (transition @ looks)
        return prior * written + 1e-30

    def _probabilities(self, scores: Tensor, shift: Tensor | float) -> Tensor:
        blend = torch.tensordot(self.trust.softmax(dim=0), scores, dims=1)
        blend = blend + 0.1 * (self.mixing @ blend) + 0.5 * self.bias[:, None]
        sharpness = USUAL_SHARPNESS * self.sharpness.clamp(max=5).exp()
        logits = sharpness * blend + (self.base_rates + shift)[:, None]
        hard = torch.sigmoid(self.hard + math.log(HARD_SHARE / (1 - HARD_SHARE)))
        return (1 - hard) * logits.softmax(dim=0) + hard * (logits / HARD_SOFTENING).softmax(dim=0) + 1e-20

    def _loss(self, prior: Tensor) -> Tensor:
        """Of the doubtful rows, and the penalty. Most pairs of classes slip alike, but a few stand out."""
        normal = [self.sharpness, self.trust / 2, self.mixing, self.bias, self.hard * 2, self.shift]
        normal += [(self.slip + 2.5) / 1.3, self.by_class]
        pairs = (self.by_pair.square() / 0.3).log1p().sum()
        likelihood = self._joint(prior, self.given).sum(dim=0).log().sum()
        return sum(each.square().sum() for each in normal) / 2 + pairs - likelihood
