"""A table's cells: rounded text for people, and unrounded numbers for the CSV file."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from bisweep.orchestrator.analysis import statistics
from bisweep.orchestrator.analysis.comparison import Gap
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.statistics import Difference, Estimate
from bisweep.orchestrator.analysis.wording import digits

#: An error this small beside its mean is float32's rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Cell:
    text: str
    #: By the suffix of their CSV column.
    numbers: Mapping[str, float | None] = field(default_factory=dict)
    bold: bool = False
    #: What the CSV file has in place of a text: a program wants `aid_cg`, and a reader AID-CG.
    key: str = ""

    @property
    def value(self) -> float | None:
        """The number by which the page sorts it."""
        return next(iter(self.numbers.values()), None)


EMPTY = Cell("–")


def named(result: MethodResult, prefix: str = "") -> Cell:
    return Cell(prefix + result.label, key=prefix + result.name + result.note)


def number(value: float | None, places: int = 4) -> Cell:
    return EMPTY if value is None else Cell(digits(value, places), {"": value})


def span(low: float, high: float) -> Cell:
    ends = dict.fromkeys(f"{round(end, 1):g}" for end in (low, high))
    return Cell(" to ".join(ends), {"best": low, "worst": high})


def count(value: int) -> Cell:
    return Cell(str(value), {"": value})


def per_cent(share: float | None) -> Cell:
    return EMPTY if share is None else Cell(f"{100 * share:z.0f}".replace("-", "−"), {"": 100 * share})


def estimate(found: Estimate | None, bold: bool = False) -> Cell:
    """Return mean ± standard error, or the mean alone if the values do not differ."""
    if found is None:
        return EMPTY
    error = found.se if found.se and found.se > _ROUNDING * abs(found.mean) else None
    text = _beside(found.mean, error) + (f" ± {_beside(error, error)}" if error else "")
    return Cell(text, {"mean": found.mean, "se": found.se}, bold)


def mean_of(values: Collection[float]) -> Cell:
    found = statistics.estimate(list(values)) if values else None
    if found and not found.se and all(isinstance(value, int) for value in values):
        return Cell(f"{found.mean:.0f}", estimate(found).numbers)
    return estimate(found)


def gap(found: Gap | None) -> Cell:
    if found is None:
        return EMPTY
    value, low, high = (digits(end, 3) for end in (found.value, found.low, found.high))
    return Cell(f"{value} ({low} to {high})", {"": found.value, "low": found.low, "high": found.high})


def interval(difference: Difference | None) -> Cell:
    if difference is None:
        return EMPTY
    mean, margin, bold = difference.mean, difference.margin, difference.significant
    text = ("+" if mean > 0 else "") + _beside(mean, margin)
    if margin is None:
        return Cell(text, {"mean": mean, "low": None, "high": None}, bold)
    low, high = mean - margin, mean + margin
    text += f" ({_beside(low, margin)} to {_beside(high, margin)})"
    return Cell(text, {"mean": mean, "low": low, "high": high}, bold)


def _beside(value: float, error: float | None) -> str:
    """Round a value to the place of the error's second digit."""
    if not error or not 1e-5 <= error < 1e5:
        return digits(value, 2 if value == error else 4)
    return f"{value:.{max(0, 1 - math.floor(math.log10(error)))}f}".replace("-", "−")
