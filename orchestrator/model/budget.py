"""How much work one configuration gets."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

#: The shares of the budget at which runs are compared, for pruning.
RUNGS = (0.1, 1 / 3)

Unit = Literal["steps", "passes", "seconds"]
#: The option, and the key of a search space, that gives a budget in each unit.
OPTION_OF: dict[Unit, str] = {"steps": "steps", "passes": "cost", "seconds": "seconds"}


class Spending(NamedTuple):
    """An amount of work, in each unit."""

    steps: float
    #: A pass is the oracle cost of one gradient over all training rows.
    passes: float
    seconds: float


@dataclass(frozen=True)
class Budget:
    amount: float
    unit: Unit = "steps"

    def __str__(self) -> str:
        return f"{self.amount:.15g} {self.unit}"

    @staticmethod
    def parse(text: str) -> "Budget":
        amount, unit = text.split()
        return Budget(round(float(amount)) if unit == "steps" else float(amount), unit)  # type: ignore[arg-type]

    @staticmethod
    def first_in(*sources: Any) -> "Budget":
        """The first budget that any of these options or search spaces gives."""
        amounts = ((getattr(source, name), unit) for source in sources for unit, name in OPTION_OF.items())
        return next((Budget(amount, unit) for amount, unit in amounts if amount), Budget(1))

    def as_option(self) -> dict[str, float]:
        """The keyword, or the entry of a search space, that asks for this budget."""
        return {OPTION_OF[self.unit]: self.amount}

    @property
    def passes(self) -> float | None:
        """The amount, if it is one of oracle cost."""
        return self.amount if self.unit == "passes" else None

    @property
    def charges_for_work(self) -> bool:
        """Whether more inner steps, or larger batches, leave fewer outer steps."""
        return self.unit != "steps"

    @property
    def is_timed(self) -> bool:
        """Whether each configuration needs a clock, and so a pack, of its own."""
        return self.unit == "seconds"

    @property
    def dearest_step(self) -> float:
        """The most passes that one step may cost. A first step may overrun a small budget."""
        return max(2 * self.amount, 100.0) if self.unit == "passes" else 1e6

    def measure(self, spending: Spending) -> float:
        """The `spending` in this budget's unit."""
        return getattr(spending, self.unit)

    def share(self, fraction: float) -> float:
        amount = round(self.amount * fraction, 9)
        return amount if self.charges_for_work else math.ceil(amount)

    def marks(self, points: int, early_points: int = 0) -> list[float]:
        """Where a run is scored: at even `points`, and at `early_points` more places spaced geometrically."""
        even = {self.share(index / points) for index in range(1, points + 1)}
        span = 1000 if self.is_timed else self.amount
        early = {self.share(span ** (index / early_points - 1)) for index in range(early_points)}
        return sorted(mark for mark in even | early if mark <= self.amount)
