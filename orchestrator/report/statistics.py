"""What a few seeds, or a search's trials, allow one to say."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

CONFIDENCE = 0.95
#: Differences whose spread is this small beside the scores are equal but for float32's rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Difference:
    mean: float
    seeds: int
    #: Half the width of the t interval. None where the seeds show no spread from which to estimate one.
    margin: float | None

    @property
    def beyond_noise(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin


def paired(first: Mapping[int, float], second: Mapping[int, float]) -> Difference | None:
    """`first` minus `second`, over the seeds that both have."""
    seeds = sorted(first.keys() & second.keys())
    if not seeds:
        return None
    differences = [first[seed] - second[seed] for seed in seeds]
    spread = statistics.stdev(differences) if len(seeds) > 1 else 0.0
    margin = None
    if spread > _ROUNDING * max(abs(scores[seed]) for scores in (first, second) for seed in seeds):
        margin = float(stdtrit(len(seeds) - 1, (1 + CONFIDENCE) / 2)) * spread / math.sqrt(len(seeds))
    return Difference(statistics.fmean(differences), len(seeds), margin)


def clear_best(scores: Mapping[str, Mapping[int, float]], higher_is_better: bool, seeds: int) -> str | None:
    """The one that has all its seeds, and beats every other by more than the noise between seeds."""
    for name, own in scores.items():
        gaps = [paired(own, other) for rival, other in scores.items() if rival != name]
        ahead = (gap and gap.beyond_noise and (gap.mean > 0) == higher_is_better for gap in gaps)
        if len(own) == seeds and gaps and all(ahead):
            return name
    return None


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
