"""The small sweep: one pack of BOME configurations on the ordinary cleaning task, in this process."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any, cast

import torch

from bisweep.tasks import BilevelLearner, Pack
from bisweep.tasks.cleaning.data import Splits
from bisweep.tasks.cleaning.task import CleaningTask

STEPS = 100
#: `outer_lr` per training row, since one weight's gradient shrinks as the rows grow in number.
WEIGHT_RATES = (0.02, 0.2)
#: `theta_lr` and `inner_lr`, times the features' largest variance in any direction.
MODEL_RATES = (0.3, 1.5)


@dataclass(frozen=True)
class _GivenRows(CleaningTask):
    rows: Splits = field(kw_only=True)

    def splits(self, seed: int) -> Splits:
        return self.rows


@dataclass(frozen=True)
class Winner:
    #: Its settings and its scores on validation 2.
    summary: dict[str, Any]
    #: The cleaned linear model, from features to logits.
    model: torch.nn.Module


def sweep(splits: Splits, seed: int) -> Winner:
    task, train = _GivenRows(rows=splits), splits.train.features
    spread = float(torch.linalg.eigvalsh(train.T @ train)[-1] / len(train) / train.var().clamp(min=1e-12))
    rates = [rate / max(spread, 1) for rate in MODEL_RATES]
    rows = [
        task.configure("bome", {"outer_lr": weight_rate * len(train), "theta_lr": rate, "inner_lr": rate})
        for weight_rate, rate in product(WEIGHT_RATES, rates)
    ]
    learner = cast(BilevelLearner, task.learner(Pack(rows, seed)))
    for _ in range(STEPS):
        learner.advance()
    scores = task.validate(learner)
    best = int(scores[task.criterion].masked_fill(learner.diverged(), torch.inf).argmin())
    summary = {
        "method": "bome",
        "configurations": len(rows),
        "settings": rows[best].values(),
        "metrics": {name: float(score[best]) for name, score in scores.items()},
    }
    return Winner(summary, task.predictor(learner, best).module.requires_grad_(False))
