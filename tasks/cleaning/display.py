"""The cleaning tasks' own scores, which say how well v finds the wrong labels, and their figure."""

import torch
from torch import Tensor

from bisweep.tasks.base import Scores
from bisweep.tasks.display import COMMON_SCORES, Display, ImageSheet, Score

#: A row counts as found once its weight is below this, which is where every weight starts.
FOUND_BELOW = 0.5

DISPLAY = Display(
    scores={
        **{name: COMMON_SCORES[name] for name in ("accuracy", "loss")},
        "f1": Score("F1 of rows found", True, per_cent=True, of_split=False),
        "auroc": Score("AUROC of rows found", True, per_cent=True, of_split=False),
    },
    views=[
        ImageSheet(
            "lowest_weighted",
            "The training images with the least weight; among equals, those that the model fits worst.",
            "lowest_weighted",
        )
    ],
    oracles=["clean_labels"],
)


def rows_found(weights: Tensor, wrong: Tensor) -> Scores:
    """How well low `weights`, `[P, rows]`, pick out the rows whose label is `wrong`."""
    if wrong.all() or not wrong.any():
        return {}
    found = weights < FOUND_BELOW
    f1 = 2 * (found & wrong).sum(dim=1).double() / (found.sum(dim=1) + wrong.sum())
    # The share of (wrong, right) pairs in which the wrong row weighs less; a tie counts half.
    suspects, rest = weights[:, wrong].contiguous(), weights[:, ~wrong].sort(dim=1).values
    lighter, not_heavier = (torch.searchsorted(rest, suspects, right=right) for right in (False, True))
    auroc = 1 - (lighter + not_heavier).double().mean(dim=1) / (2 * rest.shape[1])
    return {"f1": f1, "auroc": auroc}
