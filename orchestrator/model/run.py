"""One configuration on one seed: a member of a pack, an Optuna trial and an MLflow run."""

import hashlib
import json
import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

from bisweep.settings import Value

#: `search` is a trial, and `confirm` a good trial's configuration on another seed. `recipe` tries out a way
#: to retrain. Only `final` and `control` runs see test.
Role = Literal["search", "confirm", "recipe", "final", "control"]
Status = Literal["unfinished", "finished", "pruned", "diverged", "failed"]
#: A step, and the figures at that step. None stands for NaN and infinity, which JSON lacks.
CurvePoint = tuple[int, dict[str, float | None]]

#: The controls of any task that retrains, and the stand-in for a search that found nothing.
FROZEN_V, BLACK_BOX, START = "frozen_v", "black_box", "starting_point"
#: Before a winner's group, it names the control that repeats the winner with v held still.
FROZEN_PREFIX = f"{FROZEN_V}:"


@dataclass
class Run:
    role: Role
    #: What the run competes in or stands for: `bome`, `bome[eta=0.1]`, `frozen_v:bome` or a control.
    group: str
    #: The name of a method, or of a control.
    method: str
    settings: dict[str, Value]
    seed: int = 0
    frozen_v: bool = False
    #: The number of the search that proposed it, or whose best trial it scores on test.
    search: int | None = None

    #: The round of the search that proposed it, and the values that Optuna drew.
    round: int = 0
    proposal: dict[str, Any] = field(default_factory=dict)
    #: The ends of the ranges that may widen, as they stood for its round.
    ranges: dict[str, list[float]] = field(default_factory=dict)
    #: What a user's sampler or pruner keeps with this `trial`, and with its `study`.
    optuna_attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The criterion at each pruning rung reached so far, and how many of those it has survived.
    rungs: list[float] = field(default_factory=list)
    rungs_passed: int = 0
    #: Whether it is the best trial of one of several searches.
    best_of_search: bool = False
    #: Whether it is the trial whose settings are recommended, or a later run of those.
    winner: bool = False

    status: Status = "unfinished"
    stop_reason: str = ""
    error: str = ""
    steps: int = 0
    #: The share of the budget spent.
    progress: float = 0.0
    #: Time in steps, with a pack's time shared evenly among its members.
    seconds: float = 0.0
    #: Bytes. It is measured for a winner's runs on `--seeds`.
    peak_memory: int | None = None
    #: The task's own criterion before the first step.
    start: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    oracle_calls: dict[str, int] = field(default_factory=dict)
    test: dict[str, float | None] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    #: The kinds of file, such as its model, that it has left in the folder.
    outputs: list[str] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)

    #: Grows with every change, so that the tracker knows what MLflow lacks.
    revision: int = 0
    #: Its group's edition when it was made. An edit of the method starts a new one, and supersedes the run.
    edition: int = 0
    superseded: bool = False

    def __post_init__(self) -> None:
        if self.role == "search" and self.search is None:
            self.search = 0

    @cached_property
    def key(self) -> str:
        """Its name in the ledger, in MLflow and in the storage: its identity when it was first stored."""
        return self.identity()

    def identity(self) -> str:
        """A digest that is equal for runs that would do the same work."""
        parts: list[Any] = [self.role, self.group, self.settings, self.seed]
        if self.edition:
            parts.append(self.edition)
        if self.scores_a_search:
            parts.append("search")
        return digest(parts)

    @property
    def sees_test(self) -> bool:
        return self.role in ("final", "control")

    @property
    def scores_a_search(self) -> bool:
        """Whether it takes the best trial of one of several searches to test."""
        return self.role == "final" and self.search is not None

    @property
    def is_showcase(self) -> bool:
        """Whether it is a winner's or a control's run on one of `--seeds`, whose curves are drawn in full."""
        return self.sees_test and not self.scores_a_search

    def score(self, key: str) -> float | None:
        """`test_NAME` is a score on test, and any other key is one of its last metrics."""
        return self.test.get(key.removeprefix("test_")) if key.startswith("test_") else self.metrics.get(key)

    def has_score(self, key: str) -> bool:
        """Whether it has recorded that score, finite or not."""
        return key.removeprefix("test_") in self.test if key.startswith("test_") else key in self.metrics

    def again(self, role: Role, seed: int, **changes: Any) -> "Run":
        """A new run of the same configuration."""
        run = Run(role, self.group, self.method, self.settings, seed, edition=self.edition)
        return replace(run, **changes)

    def repeats(self, other: "Run") -> bool:
        """Whether both are runs of one configuration."""
        return (self.group, self.edition, self.settings) == (other.group, other.edition, other.settings)

    def reopen(self) -> None:
        """Have it trained again."""
        self.status, self.error, self.stop_reason = "unfinished", "", ""

    def to_json(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    def as_trial(self, task: str) -> dict[str, Any]:
        """The run as `--json` prints a trial."""
        trial = {
            "task": task,
            "method": self.method,
            "group": self.group,
            "settings": self.settings,
            "seed": self.seed,
            "search": self.search,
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

    def apply(self, run: Run) -> None:
        for name, value in self.changes.items():
            setattr(run, name, value)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
