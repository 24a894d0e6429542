"""A table's cells: rounded text for people, and whole numbers for the CSV file."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from bisweep.orchestrator.analysis import statistics
from bisweep.orchestrator.analysis.comparison import Gap
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.statistics import Difference, Estimate
from bisweep.orchestrator.analysis.wording import digits


@dataclass(frozen=True)
class Cell:
    text: str
    #: By the suffix of their CSV column.
    numbers: Mapping[str, float | None] = field(default_factory=dict)
    bold: bool = False
    #: What the CSV file has in place of a text: a program wants `aid_cg`, and a reader AID-CG.
    key: str = ""


EMPTY = Cell("–")


def named(result: MethodResult, prefix: str = "") -> Cell:
    return Cell(prefix + result.label, key=prefix + result.name + result.note)


def number(value: float | None, places: int = 4) -> Cell:
    return EMPTY if value is None else Cell(digits(value, places), {"": value})


def span(low: float, high: float) -> Cell:
    return Cell(
        " to ".join(dict.fromkeys(f"{round(end, 1):g}" for end in (low, high))), {"best": low, "worst": high}
    )


def count(value: int) -> Cell:
    return Cell(str(value), {"": value})


def estimate(found: Estimate | None, bold: bool = False) -> Cell:
    """Mean ± standard error."""
    if found is None:
        return EMPTY
    text = _beside(found.mean, found.se) + (f" ± {_beside(found.se, found.se)}" if found.se else "")
    return Cell(text, {"mean": found.mean, "se": found.se}, bold)


def mean_of(values: Collection[float]) -> Cell:
    return estimate(statistics.estimate(list(values)) if values else None)


def gap(found: Gap | None) -> Cell:
    if found is None:
        return EMPTY
    value, low, high = (digits(end, 3) for end in (found.value, found.low, found.high))
    return Cell(f"{value} [{low}, {high}]", {"": found.value, "low": found.low, "high": found.high})


def interval(difference: Difference | None) -> Cell:
    if difference is None:
        return EMPTY
    mean, margin, bold = difference.mean, difference.margin, difference.significant
    text = ("+" if mean > 0 else "") + _beside(mean, margin)
    if margin is None:
        return Cell(text, {"mean": mean, "low": None, "high": None}, bold)
    low, high = mean - margin, mean + margin
    text += f" [{_beside(low, margin)}, {_beside(high, margin)}]"
    return Cell(text, {"mean": mean, "low": low, "high": high}, bold)


def _beside(value: float, error: float | None) -> str:
    """A value rounded to the place of the error's second digit."""
    if not error or not 1e-5 <= error < 1e5:
        return digits(value, 2 if value == error else 4)
    return f"{value:.{max(0, 1 - math.floor(math.log10(error)))}f}".replace("-", "−")
