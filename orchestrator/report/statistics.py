"""What a few seeds, or a search's trials, allow one to say."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from scipy.special import stdtr, stdtrit
from scipy.stats import false_discovery_control

CONFIDENCE = 0.95
#: Differences whose spread is this small beside the scores are equal but for float32's rounding.
_ROUNDING = 1e-6

Key = TypeVar("Key")


@dataclass(frozen=True)
class Difference:
    mean: float
    seeds: int
    #: Half the width of the t interval. None where the seeds show no spread from which to estimate one.
    margin: float | None
    #: The chance of so large a difference, either way, between equals.
    p: float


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
    return replace(difference, p=ratio.p if ratio.mean * difference.mean > 0 else 1.0)


def _paired(pairs: Sequence[tuple[float, float]], exact: bool) -> Difference:
    differences, seeds = [a - b for a, b in pairs], len(pairs)
    mean, spread = statistics.fmean(differences), statistics.stdev(differences) if seeds > 1 else 0.0
    rounding = _ROUNDING * max(abs(score) for pair in pairs for score in pair)
    if spread > rounding:
        error = spread / math.sqrt(seeds)
        margin = float(stdtrit(seeds - 1, (1 + CONFIDENCE) / 2)) * error
        return Difference(mean, seeds, margin, 2 * float(stdtr(seeds - 1, -abs(mean) / error)))
    if abs(mean) <= rounding:
        return Difference(mean, seeds, None, 1.0)
    # Counted scores, such as accuracies, can differ by the same amount on every seed by luck: a sign test.
    return Difference(mean, seeds, None, 0.0 if exact else 2.0 ** (1 - seeds))


def beyond_noise(differences: Mapping[Key, Difference | None], rivals: float = math.inf) -> set[Key]:
    """Those that stand after Holm's correction.

    Among all pairs of many methods, that would leave a few seeds unable to show anything. So it need count no
    more than one method's `rivals`: each method then has a 5% chance at most of being wrongly told from any.
    Benjamini and Hochberg's rule must agree, which holds that chance to 5% for them all if all are equal.
    """
    chances = {key: difference.p for key, difference in differences.items() if difference}
    keys, clear = sorted(chances, key=chances.__getitem__), set()
    rates = false_discovery_control([chances[key] for key in keys]) if keys else ()
    for place, (key, rate) in enumerate(zip(keys, rates, strict=True)):
        if max(rate, chances[key] * min(len(keys) - place, rivals)) > 1 - CONFIDENCE:
            break
        clear.add(key)
    return clear


def best_in_order(values: Sequence[float | None], maximise: bool) -> list[float | None]:
    """The best of the first 1, 2, … trials. None stands for a trial that was spent and gave no result."""
    choose = max if maximise else min
    best: list[float | None] = [None]
    for value in values:
        best.append(choose((each for each in (best[-1], value) if each is not None), default=None))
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
