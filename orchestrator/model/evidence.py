"""The record of a task's or a method's code and behaviour, and how two records are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

#: By a name fit for a message: an exact checksum, or figures that are compared within rounding.
Evidence = dict[str, Any]
#: The name, among the evidence, of a score before the first step.
START_SCORE = "its {} at the start"
#: The rounding that another processor may bring, in float32 and in bfloat16.
TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-4, 3e-2
_MOST_NAMES = 4


@dataclass(frozen=True)
class Fingerprint:
    """Identifies the code of a method or a task."""

    #: A checksum for each function and constant of the user's, by name.
    own: dict[str, str] = field(default_factory=dict)
    #: One for all that it reaches of bisweep, which can be compared within one version only.
    built_in: str = ""
    revision: int = 1
    version: str = ""

    def changes(self, other: "Fingerprint") -> str:
        """The names of what differs, as a phrase; empty if nothing does."""
        found = sorted(name for name in self.own | other.own if self.own.get(name) != other.own.get(name))
        if self.revision != other.revision:
            found.append("its revision")
        elif self.version == other.version and self.built_in != other.built_in:
            found.append("bisweep's own source")
        return _some(found)


def changed(stored: Evidence, now: Evidence, half_precision: bool = False) -> str:
    """The names of the evidence that both have and that differs, as a phrase; empty if none does."""
    tolerance = HALF_PRECISION_TOLERANCE if half_precision else TOLERANCE
    return _some([name for name in stored if name in now and not agree(stored[name], now[name], tolerance)])


def agree(stored: str | Sequence[float | None], now: str | Sequence[float | None], tolerance: float) -> bool:
    """Whether two checksums are equal, or two lists of figures are to within a share of the largest."""
    if isinstance(stored, str) or isinstance(now, str) or len(stored) != len(now):
        return stored == now
    allowed = tolerance * max((abs(number) for number in stored if number), default=0.0) + 1e-12
    return all(
        a == b if a is None or b is None else math.isclose(a, b, abs_tol=allowed)
        for a, b in zip(stored, now, strict=True)
    )


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
