"""One configuration on one seed: a row of a pack, an Optuna trial and an MLflow run."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from bisweep.settings import Value

Role = Literal["search", "final", "control"]
Status = Literal["unfinished", "finished", "pruned", "diverged", "failed"]
#: A step, and the figures at that step. None stands for NaN and infinity, which JSON lacks.
CurvePoint = tuple[int, dict[str, float | None]]

FROZEN_PREFIX = "frozen_v:"


@dataclass
class Run:
    role: Role
    #: What the run competes in or stands for: `bome`, `bome[eta=0.1]`, `frozen_v:bome` or a task's control.
    group: str
    #: The name of a method, or of a task's control.
    method: str
    settings: dict[str, Value]
    seed: int = 0
    frozen_v: bool = False

    #: The round of the search that proposed it, and the values that Optuna drew.
    round: int = 0
    proposal: dict[str, Any] = field(default_factory=dict)
    #: The criterion at each pruning rung reached so far.
    rungs: list[float] = field(default_factory=list)
    winner: bool = False

    status: Status = "unfinished"
    stop_reason: str = ""
    error: str = ""
    steps: int = 0
    #: The share of the budget spent.
    progress: float = 0.0
    #: Time in steps, with a pack's time shared evenly among its rows.
    seconds: float = 0.0
    metrics: dict[str, float | None] = field(default_factory=dict)
    oracle_calls: dict[str, int] = field(default_factory=dict)
    test: dict[str, float | None] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, str] = field(default_factory=dict)
    #: Grows with every change, so that the tracker knows what MLflow lacks.
    revision: int = 0

    @cached_property
    def key(self) -> str:
        return digest([self.role, self.group, self.settings, self.seed])

    def as_trial(self, task: str) -> dict[str, Any]:
        trial = {
            "task": task,
            "method": self.method,
            "group": self.group,
            "settings": self.settings,
            "seed": self.seed,
            "status": self.status,
            "steps": self.steps,
            "metrics": self.metrics,
            "oracle_calls": self.oracle_calls,
            "stop_reason": self.stop_reason,
        }
        return trial | ({"error": self.error} if self.error else {})


@dataclass
class Update:
    """News of one run, from wherever it trains."""

    key: str
    #: New values for the run's fields.
    changes: dict[str, Any]
    points: list[CurvePoint] = field(default_factory=list)
    #: True once the run has reached the rung that it was sent to.
    at_rung: bool = False
    #: A pickled `Predictor`.
    model: bytes | None = None

    def apply(self, run: Run) -> None:
        for name, value in self.changes.items():
            setattr(run, name, value)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
