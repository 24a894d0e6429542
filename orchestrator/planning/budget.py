"""How much work one configuration gets."""

import math
import sys
from dataclasses import dataclass
from typing import Literal

from bisweep.orchestrator.planning.options import Options
from bisweep.search_spaces import Space
from bisweep.tasks import Task

#: For the many short trials of the space `auto`. Scoring and storing more would cost more than they do.
FEW_CURVE_POINTS = 6
#: The shares of the budget at which runs are compared, for pruning.
RUNGS = (0.1, 1 / 3)


@dataclass(frozen=True)
class Budget:
    amount: float
    #: A pass is the oracle cost of one gradient over all training rows.
    unit: Literal["steps", "passes"] = "steps"

    def __str__(self) -> str:
        return f"{self.amount:.15g} {self.unit}"

    @staticmethod
    def parse(text: str) -> "Budget":
        amount, unit = text.split()
        return Budget(round(float(amount))) if unit == "steps" else Budget(float(amount), "passes")

    def share(self, fraction: float) -> float:
        amount = round(self.amount * fraction, 9)
        return math.ceil(amount) if self.unit == "steps" else amount

    def marks(self, early_points: int = 0, points: int = Task.curve_points) -> list[float]:
        """Where a run is scored: at even `points`, and at `early_points` more places spaced geometrically."""
        even = {self.share(index / points) for index in range(1, points + 1)}
        early = {self.share(self.amount ** (index / early_points - 1)) for index in range(early_points)}
        return sorted(mark for mark in even | early if mark <= self.amount)


def choose_budget(task: Task, options: Options, *spaces: Space) -> Budget:
    """The user's, or that of the first space that has one."""
    if task.is_stream and (options.steps or options.cost):
        settings = ", ".join(f"task.{name}" for name in task.specs())
        print(f"warning: {task.name} is one pass, whatever the budget; see {settings}", file=sys.stderr)
    sources: list[Options | Space] = [options, *spaces]
    source = next((each for each in sources if each.steps or each.cost), options)
    return Budget(source.cost, "passes") if source.cost else Budget(int(source.steps or 1))
