"""A table's cells: rounded text for people, and whole numbers for the CSV file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bisweep.orchestrator.record.results import mean_and_error
from bisweep.orchestrator.report.contender import Contender
from bisweep.orchestrator.report.statistics import Difference


@dataclass(frozen=True)
class Cell:
    text: str
    #: By the suffix of their CSV column.
    numbers: Mapping[str, float | None] = field(default_factory=dict)
    bold: bool = False
    #: What the CSV file has in place of a text: a program wants `aid_cg`, and a reader AID-CG.
    key: str = ""


EMPTY = Cell("–")


def named(contender: Contender, prefix: str = "") -> Cell:
    return Cell(prefix + contender.label, key=prefix + contender.name + contender.note)


def number(value: float | None, digits: int = 4) -> Cell:
    return EMPTY if value is None else Cell(_significant(value, digits), {"": value})


def span(low: float, high: float) -> Cell:
    return Cell(
        " to ".join(dict.fromkeys(f"{round(end, 1):g}" for end in (low, high))), {"best": low, "worst": high}
    )


def count(value: int) -> Cell:
    return Cell(str(value), {"": value})


def estimate(values: Sequence[float], bold: bool = False) -> Cell:
    """Mean ± standard error."""
    if not values:
        return EMPTY
    found = mean_and_error(values)
    mean, error = found["mean"], found["se"]
    text = _beside(mean, error) + (f" ± {_beside(error, error)}" if error is not None else "")
    return Cell(text, {"mean": mean, "se": error}, bold)


def interval(difference: Difference | None, bold: bool) -> Cell:
    if difference is None:
        return EMPTY
    mean, margin = difference.mean, difference.margin
    text = "+" * (mean > 0) + _beside(mean, margin)
    if margin is None:
        return Cell(text, {"mean": mean, "low": None, "high": None}, bold)
    low, high = mean - margin, mean + margin
    text += f" [{_beside(low, margin)}, {_beside(high, margin)}]"
    return Cell(text, {"mean": mean, "low": low, "high": high}, bold)


def _beside(value: float, error: float | None) -> str:
    """To the place of the error's second digit."""
    if not error or not 1e-5 <= error < 1e5:
        return _significant(value, 2 if value == error else 4)
    return f"{value:.{max(0, 1 - math.floor(math.log10(error)))}f}".replace("-", "−")


def _significant(value: float, digits: int) -> str:
    if 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:.0f}".replace("-", "−")
    return (f"{value:#.{digits}g}" if value else "0").removesuffix(".").replace("-", "−")
