"""From class scores to the chance that a label is wrong.

A row's true class k has probability p(k | x), and is written down as j with probability T[k, j]. Trusted
rows show k, and doubtful rows j. One penalised likelihood over both fits T and the map from scores to p;
then P(k | x, j) ∝ p(k | x) · T[k, j].
"""

import math

import torch
from torch import Tensor

from bisweep.labels.scoring.models import sample

#: Rows times classes that the fit looks at, of each kind of row.
FIT_CELLS = 200_000
FEWEST_FIT_ROWS = 10_000
ITERATIONS = 80
USUAL_SHARPNESS = 4.0
#: The doubtful rows fit a blunt model with few slips about as well as a sharp one with many. The trusted
#: rows tell the two apart, so each counts this many times.
TRUSTED_WEIGHT = 3
#: A share of rows is harder than their scores suggest, and has logits this many times smaller.
HARD_SHARE, HARD_SOFTENING = 0.1, 2.5


class NoiseModel:
    def __init__(self, scores: Tensor, labels: Tensor, trusted: Tensor, seed: int) -> None:
        """Fit to held-out `scores` `[n, classes, models]`, `labels` `[n]` and the mask `trusted` `[n]`."""
        _, classes, models = scores.shape
        self.centre = scores.mean(dim=0)
        self.spread = (scores - self.centre).std(dim=(0, 1)).clamp(min=1e-6)
        self.off_diagonal = 1 - torch.eye(classes)
        shares = labels.bincount(minlength=classes) + 1.0
        self.base_rates = (shares / shares.sum()).log()

        # Calibration: how far to trust each model, and corrections by class.
        self.sharpness, self.trust = torch.zeros(()), torch.zeros(models)
        self.mixing, self.bias = torch.zeros(classes, classes), torch.zeros(classes)
        self.hard = torch.zeros(())
        #: The trusted rows need not have the doubtful rows' class shares.
        self.shift = torch.zeros(classes)
        # T: the log odds of a slip, and departures from them by true class and by pair.
        self.slip = torch.tensor(-2.0)
        self.by_class, self.by_pair = torch.zeros(classes, 1), torch.zeros(classes, classes)

        most = max(FIT_CELLS // classes, FEWEST_FIT_ROWS)
        sure, unsure = (mask.nonzero()[:, 0] for mask in (trusted, ~trusted))
        sure, unsure = (rows[sample(len(rows), most, seed)] for rows in (sure, unsure))
        self._fit(self._standard(scores[sure]), labels[sure], self._standard(scores[unsure]), labels[unsure])

    def transition(self) -> Tensor:
        odds = self.slip - math.log(len(self.bias) - 1) + 0.3 * self.by_class + self.by_pair
        return (odds * self.off_diagonal).softmax(dim=1)

    def prior(self, scores: Tensor) -> Tensor:
        """p(k | x) for rows of the doubtful table, `[n, classes]`."""
        return self._probabilities(self._standard(scores), self.shift).T

    def posterior(self, scores: Tensor, given: Tensor) -> Tensor:
        """P(k | x, given label), `[n, classes]`."""
        joint = self.prior(scores).double() * self.transition().T[given].clamp(min=1e-30)
        return joint / joint.sum(dim=1, keepdim=True)

    def _standard(self, scores: Tensor) -> Tensor:
        """`[models, classes, n]`: with rows last, a softmax over few classes vectorises."""
        return ((scores - self.centre) / self.spread).permute(2, 1, 0).contiguous()

    def _probabilities(self, standard: Tensor, shift: Tensor | float) -> Tensor:
        blend = torch.tensordot(self.trust.softmax(dim=0), standard, dims=1)
        blend = blend + 0.1 * (self.mixing @ blend) + 0.5 * self.bias[:, None]
        logits = (
            USUAL_SHARPNESS * self.sharpness.clamp(max=5).exp() * blend + (self.base_rates + shift)[:, None]
        )
        hard = torch.sigmoid(self.hard + math.log(HARD_SHARE / (1 - HARD_SHARE)))
        return (1 - hard) * logits.softmax(dim=0) + hard * (logits / HARD_SOFTENING).softmax(dim=0) + 1e-20

    def _penalty(self) -> Tensor:
        """Minus the log prior. Most pairs of classes slip alike, but its heavy tail lets a few stand out."""
        normal = [self.sharpness, self.trust / 2, self.mixing, self.bias, self.hard * 2, self.shift]
        normal += [(self.slip + 2.5) / 1.3, self.by_class]
        pairs = (self.by_pair.square() / 0.3).log1p().sum()
        return sum(each.square().sum() for each in normal) / 2 + pairs

    def _start_transition(self, unsure: Tensor, given: Tensor) -> None:
        """Start from the plain confusion of scores with labels. From a uniform T, no pair would stand out."""
        classes = len(self.bias)
        guesses = unsure.mean(dim=0).argmax(dim=0)
        counts = (guesses * classes + given).bincount(minlength=classes**2).reshape(classes, classes) + 1.0
        odds = (counts / counts.diagonal()[:, None]).log() + math.log(classes - 1)
        self.slip = odds[self.off_diagonal > 0].median().clamp(max=0)
        self.by_pair = (odds - self.slip).clamp(min=0) * self.off_diagonal

    def _fit(self, sure: Tensor, truth: Tensor, unsure: Tensor, given: Tensor) -> None:
        self._start_transition(unsure, given)
        parameters = [self.sharpness, self.trust, self.mixing, self.bias, self.hard, self.shift]
        parameters += [self.slip, self.by_class, self.by_pair]
        optimiser = torch.optim.LBFGS(
            [each.requires_grad_() for each in parameters],
            max_iter=ITERATIONS,
            history_size=20,
            tolerance_change=1e-3,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            optimiser.zero_grad()
            of_trusted = self._probabilities(sure, 0.0).gather(0, truth[None])
            of_doubtful = (self.transition().T @ self._probabilities(unsure, self.shift)).gather(
                0, given[None]
            )
            total = (
                self._penalty() - TRUSTED_WEIGHT * of_trusted.log().sum() - (of_doubtful + 1e-30).log().sum()
            )
            total.backward()
            return total

        with torch.enable_grad():
            optimiser.step(loss)
        for each in parameters:
            each.requires_grad_(False)
