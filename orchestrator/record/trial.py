"""One configuration on one seed: a row of a pack, an Optuna trial and an MLflow run."""

import hashlib
import json
import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

from bisweep.settings import Value

Role = Literal["search", "confirm", "final", "control"]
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

    #: How many rungs it has been judged at and has survived.
    rungs_passed: int = 0
    #: The ends of the ranges that may widen, as they stood for its round.
    ranges: dict[str, list[float]] = field(default_factory=dict)
    #: The criterion before the first step.
    start: float | None = None
    #: Its group's edition when it was made. An edit of the method starts a new one, and supersedes the run.
    edition: int = 0
    superseded: bool = False

    @cached_property
    def key(self) -> str:
        """Its name in the ledger, in MLflow and in the storage: its identity when it was first stored."""
        return self.identity()

    def identity(self) -> str:
        return digest(
            [self.role, self.group, self.settings, self.seed, *([self.edition] if self.edition else [])]
        )

    @property
    def sees_test(self) -> bool:
        return self.role in ("final", "control")

    def again(self, role: Role, seed: int, **changes: Any) -> "Run":
        """A new run of the same configuration."""
        return replace(
            Run(role, self.group, self.method, self.settings, seed, edition=self.edition), **changes
        )

    def repeats(self, other: "Run") -> bool:
        return (self.group, self.edition, self.settings) == (other.group, other.edition, other.settings)

    def written(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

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
    #: The kinds of file, such as its model, that the run has left in the storage.
    outputs: list[str] = field(default_factory=list)

    def apply(self, run: Run) -> None:
        for name, value in self.changes.items():
            setattr(run, name, value)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
