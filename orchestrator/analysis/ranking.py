"""Tests which methods are clearly behind the best, with a whole search as the unit.

Search r of every method has the same data, so a table of searches by methods is a randomised block design.
At each look, Tukey's test gives a margin, and a method is behind if its mean is further than that from the
best. Three things are added to the textbook's test:

- A method whose differences from the best vary more than the pooled variance says has its own variance.
- Methods fall behind from the last place upwards, so a worse one is never tied while a better one is behind.
- The test is then repeated without them, as a step-down procedure is, which sharpens it for the others.

A method with more scores that are not finite than another is ranked after it, without a test.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

import numpy as np
import pandas as pd

from bisweep.orchestrator.model.spec import Look

#: Differences this small beside the scores are float32's rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Ranking:
    #: A row for each method, best first: its number of `searches`, how many were `lost`, its `gap` to the
    #: best with that gap's `margin`, and `ahead_of`, the number of last places that it clearly leads.
    table: pd.DataFrame
    #: Whether gaps are between logarithms, and so stand for ratios.
    is_logarithmic: bool

    def in_doubt(self) -> list[str]:
        """The best, and those that are not clearly behind it."""
        return (
            list(self.table.index[: len(self.table) - self.table["ahead_of"].iloc[0]])
            if len(self.table)
            else []
        )

    def resolution(self) -> float:
        """The smallest gap to the best that would have counted as clear."""
        return float(self.table["margin"].iloc[max(len(self.in_doubt()) - 1, 1)])


def is_logarithmic(scores: Sequence[float], maximise: bool, floor: float | None) -> bool:
    """Whether scores are compared by their ratios, as losses and norms are."""
    return not maximise and (floor is not None or not any(score <= 0 for score in scores))


def rank(
    scores: Mapping[str, Sequence[float]],
    looks: Sequence[Look],
    maximise: bool = False,
    floor: float | None = None,
) -> Ranking:
    """Rank methods by their scores in search 0, 1, and so on. NaN is a score that was not finite."""
    logarithmic = is_logarithmic([score for column in scores.values() for score in column], maximise, floor)
    columns = {}
    for name, column in scores.items():
        values = pd.Series(column, dtype=float).clip(lower=floor)
        columns[name] = (np.log(values) if logarithmic else -values if maximise else values).fillna(math.inf)
    losses = pd.DataFrame(columns)
    searches, is_lost = losses.count(), np.isinf(losses)
    if losses.empty:
        return Ranking(pd.DataFrame(), logarithmic)
    losses = _with_lost_searches_finite(losses)

    tests, leader = [], losses.mean().idxmin()
    behind, margins = list[str](), dict.fromkeys(losses, math.inf)
    for look in looks:
        present = [name for name in losses if name not in behind and searches[name] >= look.searches]
        # A lost search has no size to test, and any stand-in for it would swamp the others' variance.
        lost = is_lost[present].head(look.searches).sum()
        if unsound := list(lost.index[lost > lost.min()]):
            behind += unsound
            leader = lost.idxmin()
        block = {name: losses[name].to_numpy()[: look.searches] for name in present if name not in unsound}
        if len(block) > 1:
            tests.append(_Tukey(block, look.alpha, not logarithmic))
        while len(block) > 1:
            test = _Tukey(block, look.alpha, not logarithmic)
            leader, found = test.order[0], test.margins(test.order[0])
            last = list(takewhile(test.beaten_by(leader).__contains__, reversed(test.order)))
            # The last of the tied stands for them all, so that none has an interval that leaves out the best.
            margins |= (
                found if last else {name: max(own, found[test.order[-1]]) for name, own in found.items()}
            )
            behind += last
            block = {name: column for name, column in block.items() if last and name not in last}

    gaps, lost = losses.sub(losses[leader], axis=0).mean(), is_lost.sum()
    order = sorted(losses, key=lambda name: (name in behind, name != leader, gaps[name]))
    known = gaps.where((lost == 0) & (lost[leader] == 0))
    table = pd.DataFrame({"searches": searches, "lost": lost, "gap": known, "margin": margins}).loc[order]
    return Ranking(table.assign(ahead_of=_places_led(order, len(behind), tests)), logarithmic)


class _Tukey:
    """Tukey's test on each method's scores in the same searches. Lower is better."""

    def __init__(self, block: Mapping[str, np.ndarray], alpha: float, may_be_counts: bool) -> None:
        self.order = sorted(block, key=lambda name: block[name].mean())
        self._scores = scores = np.array([block[name] for name in self.order])
        methods, searches = scores.shape
        freedom = (searches - 1) * (methods - 1)
        residuals = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True) + scores.mean()
        self._pooled = 2 * np.square(residuals).sum() / freedom
        self._factor = _studentized_range(1 - alpha, methods, freedom) / math.sqrt(2 * searches)
        self._rounding = _ROUNDING * max(np.abs(scores).max(), 0 if may_be_counts else 1)
        # Counts, such as accuracies, can differ by the same amount in every search by luck: a sign test.
        by_luck = (
            may_be_counts and scores.std(axis=1).max() > self._rounding and 2.0 ** (1 - searches) > alpha
        )
        self._without_noise = math.inf if by_luck else self._rounding

    def margins(self, reference: str) -> dict[str, float]:
        """How far each method's mean must be from that of `reference`."""
        variances = self._differences(reference).var(axis=1, ddof=1)
        margins = self._factor * np.sqrt(np.maximum(variances, self._pooled))
        return dict(
            zip(self.order, np.where(margins > self._rounding, margins, self._without_noise), strict=True)
        )

    def beaten_by(self, reference: str) -> set[str]:
        gaps, margins = self._differences(reference).mean(axis=1), self.margins(reference)
        return {name for name, gap in zip(self.order, gaps, strict=True) if gap > margins[name]}

    def _differences(self, reference: str) -> np.ndarray:
        return self._scores - self._scores[self.order.index(reference)]


def _places_led(order: Sequence[str], behind_the_best: int, tests: Sequence[_Tukey]) -> list[int]:
    """How many last places each method clearly leads. None leads more than a better one does."""
    led = [behind_the_best]
    for place, name in enumerate(order[1:], start=1):
        beaten = {other for test in tests if led[-1] and name in test.order for other in test.beaten_by(name)}
        led.append(min(led[-1], len(list(takewhile(beaten.__contains__, reversed(order[place + 1 :]))))))
    return led


def _with_lost_searches_finite(losses: pd.DataFrame) -> pd.DataFrame:
    """Give a lost search a score so bad that no mean over the other searches can make up for it."""
    known = losses.replace(math.inf, math.nan)
    low, high = np.nan_to_num([known.min().min(), known.max().max()])
    return losses.replace(math.inf, high + len(losses) * (high - low + 1))


@cache
def _studentized_range(chance: float, methods: int, freedom: int) -> float:
    from scipy.stats import studentized_range  # slow to import

    return float(studentized_range.ppf(chance, methods, freedom))
