"""Each row's probable true class, from the sweep, held-out models and the noise model together."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bisweep.labels.scoring.models import FOREST_FEATURES, Forest, Model, Ridge, compress, kernel_features
from bisweep.labels.scoring.noise import NoiseModel
from bisweep.labels.scoring.sweep import Winner, sweep
from bisweep.labels.task import make_splits
from bisweep.tasks.cleaning.data import Split

ROUNDS = 2


@dataclass(frozen=True)
class Verdict:
    #: `[n, classes]`, for the doubtful rows: P(true class | features, given label).
    posterior: Tensor
    #: The share of trusted rows, or of doubtful ones if there are none, whose label the models predict.
    accuracy: float
    winner: Winner | None


def judge(
    features: Tensor, labels: Tensor, trusted: Tensor, classes: int, seed: int, say: Callable[[str], None]
) -> Verdict:
    """`labels` is -1 where there is none; such rows get a posterior from their features alone."""
    doubtful = ~trusted & (labels >= 0)
    labelled = labels >= 0
    compact = compress(features, seed)
    targets = one_hot(labels.clamp(min=0), classes).float()
    targets[~labelled] = targets[labelled].mean(dim=0)

    winner = None
    if len(labels[trusted].unique()) == classes:
        say("Sweeping the hyper-cleaning task")
        unsure, sure = (Split(compact[rows], labels[rows]) for rows in (doubtful, trusted))
        splits = make_splits(unsure, sure, classes, seed)
        winner = sweep(splits, seed)
        # The winner has fitted validation 1, so only validation 2 can say how far to trust it.
        seen = (splits.train, splits.validation2)
        logits = torch.cat([winner.model(part.features) for part in seen]).log_softmax(dim=1)[..., None]
        logits = logits - logits.mean(dim=1, keepdim=True)
        given = splits.train.labels
        is_second = torch.arange(len(logits)) >= len(given)
        noise = NoiseModel(logits, torch.cat([part.labels for part in seen]), is_second, seed)
        targets[doubtful] = noise.posterior(logits[~is_second], given).float()

    say("Scoring each row with models that have not seen its label")
    models: list[Model] = [Ridge(compact.clone()), Ridge(kernel_features(compact, seed))]
    if features.shape[1] <= FOREST_FEATURES:
        models.append(Forest(features, seed))
    for _ in range(ROUNDS):
        scores = torch.stack([model.held_out(targets) for model in models], dim=2)
        noise = NoiseModel(scores[labelled], labels[labelled], trusted[labelled], seed)
        posterior = noise.prior(scores).double()
        checked = trusted if trusted.any() else doubtful
        accuracy = float((posterior[checked].argmax(dim=1) == labels[checked]).float().mean())
        posterior[doubtful] = noise.posterior(scores[doubtful], labels[doubtful])
        targets[~trusted] = posterior[~trusted].float()
    return Verdict(posterior[~trusted], accuracy, winner)
