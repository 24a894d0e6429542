"""What a few seeds, or a search's trials, allow one to say."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from scipy.special import stdtr, stdtrit

CONFIDENCE = 0.95
#: Differences whose spread is this small beside the scores are equal but for float32's rounding.
_ROUNDING = 1e-6

Key = TypeVar("Key")


class Estimate(NamedTuple):
    mean: float
    #: The standard error of the mean. One value has none.
    se: float | None
    n: int


def estimate(values: Sequence[float], floor: float | None = None) -> Estimate:
    """The mean of some values; with a `floor`, their geometric mean."""
    if floor is not None:
        logarithm = estimate([math.log(max(value, floor)) for value in values])
        mean = math.exp(logarithm.mean)
        return Estimate(mean, logarithm.se and mean * logarithm.se, len(values))
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return Estimate(statistics.fmean(values), error, len(values))


@dataclass(frozen=True)
class Difference:
    mean: float
    seeds: int
    #: Half the width of the t interval. None where the seeds show no spread from which to estimate one.
    margin: float | None
    #: The chance of so large a difference, either way, between equals.
    p: float
    #: The mean difference that was tested, which is that of the logarithms where there is a floor.
    direction: float
    #: Whether it stands after the correction for its family of comparisons.
    significant: bool = False


def paired(
    first: Mapping[int, float],
    second: Mapping[int, float],
    *,
    exact: bool = False,
    floor: float | None = None,
) -> Difference | None:
    """`first` minus `second`, over the seeds that both have.

    `exact` says that neither depends on the seed. With a `floor`, p is that of the scores' logarithms.
    """
    seeds = sorted(first.keys() & second.keys())
    if not seeds:
        return None
    pairs = [(first[seed], second[seed]) for seed in seeds]
    difference = _paired(pairs, exact)
    if floor is None:
        return difference
    ratio = _paired([(math.log(max(a, floor)), math.log(max(b, floor))) for a, b in pairs], exact)
    return replace(
        difference, p=ratio.p if ratio.mean * difference.mean > 0 else 1.0, direction=ratio.direction
    )


def _paired(pairs: Sequence[tuple[float, float]], exact: bool) -> Difference:
    differences, seeds = [a - b for a, b in pairs], len(pairs)
    mean, spread = statistics.fmean(differences), statistics.stdev(differences) if seeds > 1 else 0.0
    rounding = _ROUNDING * max(abs(score) for pair in pairs for score in pair)
    if spread > rounding:
        error = spread / math.sqrt(seeds)
        margin = float(stdtrit(seeds - 1, (1 + CONFIDENCE) / 2)) * error
        return Difference(mean, seeds, margin, 2 * float(stdtr(seeds - 1, -abs(mean) / error)), mean)
    if abs(mean) <= rounding:
        return Difference(mean, seeds, None, 1.0, 0.0)
    # Counted scores, such as accuracies, can differ by the same amount on every seed by luck: a sign test.
    return Difference(mean, seeds, None, 0.0 if exact else 2.0 ** (1 - seeds), mean)


def with_holm(differences: Mapping[Key, Difference | None]) -> dict[Key, Difference | None]:
    """The differences, with those marked `significant` that stand after Holm's correction."""
    known = sorted(((key, found) for key, found in differences.items() if found), key=lambda pair: pair[1].p)
    corrected = dict(differences)
    for place, (key, difference) in enumerate(known):
        if difference.p * (len(known) - place) > 1 - CONFIDENCE:
            break
        corrected[key] = replace(difference, significant=True)
    return corrected


def best_in_order(values: Sequence[float | None], maximise: bool) -> list[float | None]:
    """The best of the first 1, 2, … trials. None stands for a trial that was spent and gave no result."""
    choose = max if maximise else min
    best: list[float | None] = [None]
    for value in values:
        best.append(choose((known for known in (best[-1], value) if known is not None), default=None))
    return best[1:]


def median_best(values: Sequence[float | None], maximise: bool) -> list[float | None]:
    """The median, over all subsets of 1, 2, … trials, of the subset's best.

    A trial with no result ranks last, so a mean would not exist. None where most subsets hold no result.
    """
    results = sorted((value for value in values if value is not None), reverse=maximise)
    medians: list[float | None] = []
    for drawn in range(1, len(values) + 1):
        median, all_missed = None, 1.0
        for rank, result in enumerate(results):
            all_missed *= 1 - drawn / (len(values) - rank)
            if all_missed <= 0.5 + 1e-9:
                median = result
                break
        medians.append(median)
    return medians
