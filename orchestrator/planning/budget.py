"""How much work one configuration gets."""

import math
from dataclasses import dataclass
from typing import Literal

CURVE_POINTS = 30


@dataclass(frozen=True)
class Budget:
    amount: float
    #: A pass is the oracle cost of one gradient over all training rows.
    unit: Literal["steps", "passes"] = "steps"

    def __str__(self) -> str:
        return f"{self.amount:g} {self.unit}"

    def share(self, fraction: float) -> float:
        amount = round(self.amount * fraction, 9)
        return math.ceil(amount) if self.unit == "steps" else amount

    def marks(self, early_points: int = 0) -> list[float]:
        """Where a run is scored: evenly, and at `early_points` more places spaced geometrically."""
        even = {self.share(index / CURVE_POINTS) for index in range(1, CURVE_POINTS + 1)}
        early = {self.share(self.amount ** (index / early_points - 1)) for index in range(early_points)}
        return sorted(mark for mark in even | early if mark <= self.amount)
