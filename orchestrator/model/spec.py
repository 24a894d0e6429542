"""A sweep as it is stored: all that its results depend on. Reading it needs no code of the user's."""

import uuid
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import bisweep
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.criterion import Criterion
from bisweep.orchestrator.model.evidence import Evidence, Fingerprint, changed
from bisweep.search_spaces.axes import Axis, Range, parse_axis
from bisweep.settings import Value
from bisweep.tasks.display import Display


class Look(NamedTuple):
    """A point at which methods are tested, and at which those that are clearly behind stop being searched."""

    searches: int
    #: Its share of the 5% chance of calling an equal method behind.
    alpha: float


FORMAT = 3
ALPHA = 0.05
#: Chosen by `benchmarks/verdict.py`.
ADAPTIVE_LOOKS = (Look(4, 0.01), Look(8, 0.015), Look(16, 0.025))


@dataclass
class Group:
    """The searches that have one winner: those of `bome`, or under `--by`, of `bome[eta=0.1]`."""

    method: str
    #: For every setting. One that is not searched has its single value.
    axes: dict[str, Axis]
    #: In each search.
    trials: int
    #: The method's published name, if it has one.
    title: str = ""
    code: Fingerprint = field(default_factory=Fingerprint)
    #: How often an edit of the method has had its runs made again.
    edition: int = 0
    #: How many searches the sweep has called for so far.
    searches: int = 1
    #: What a user's method computes on a small problem, once a run has shown that it is safe to call.
    probe: dict[str, Any] | None = None


@dataclass(kw_only=True)
class SweepSpec:
    task: str
    task_settings: dict[str, Value]
    criterion: Criterion
    space: str
    groups: dict[str, Group]
    #: None for a stream, which sets its own length.
    budget: Budget | None
    #: `grid`, `tpe`, `random`, or `tune` for trials that the user's own Tune experiment ran.
    search: str
    #: Whether the space is `auto`, or is built on it.
    auto: bool = False
    trials: int | None = None
    looks: tuple[Look, ...] = (Look(1, ALPHA),)
    prune: bool = False
    #: The settings, with commas between them, for whose values there are separate winners.
    by: str | None = None
    seeds: int
    controls: bool = True
    #: The `class` and the arguments of a user's own sampler and pruner.
    sampler: dict[str, Any] | None = None
    pruner: dict[str, Any] | None = None
    #: Why a method that was asked for cannot run on the task.
    left_out: dict[str, str] = field(default_factory=dict)
    #: How the task has its results shown.
    display: Display = field(default_factory=Display)
    #: The settings of the recipe by which θ is retrained, once that is chosen.
    retraining: dict[str, Value] | None = None
    #: The fields of the `Replaying` by which every run computes its oracles; None if they are plain.
    replaying: dict[str, bool] | None = None

    task_code: Fingerprint = field(default_factory=Fingerprint)
    #: What the task's `prepare` returned.
    data_checksum: str = ""
    #: What the task reads and computes in the search, and on test once that has been opened.
    evidence: Evidence = field(default_factory=dict)
    test_evidence: Evidence | None = None

    #: Format 1's TPE had rounds of 10. Otherwise their sizes follow from the number of trials.
    round_size: int | None = None
    #: 1 if it was begun in format 1 or 2. `compare` then searches once and scores the method's own θ, and
    #: `auto` centres its ranges on the task's defaults for each method's name.
    protocol: int = 2

    name: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: None for the SQLite store inside the folder. Neither it nor the command holds a secret.
    tracking_uri: str | None = None
    command: str | None = None
    #: Of the bisweep that last worked on the sweep.
    version: str = bisweep.__version__
    #: That in which it was read. It is always written in the newest.
    format: int = FORMAT
    #: Warnings that stay with the results, by the method that they are about, or by some other key.
    lasting_warnings: dict[str, str] = field(default_factory=dict)

    @property
    def experiment(self) -> str:
        """Its name in MLflow, where other people's sweeps may have the same `name`."""
        return f"{self.name} ({self.id[:8]})"

    @property
    def is_repeated(self) -> bool:
        """Whether each method is searched more than once."""
        return self.looks[0].searches > 1

    def task_changes(self, other: "SweepSpec") -> list[str]:
        """How the task of the `other` sweep differs in its code, its data or what it computes."""
        found = []
        if names := self.task_code.changes(other.task_code):
            found.append(f"the code that defines the task has changed ({names})")
        if self.data_checksum != other.data_checksum:
            found.append(f"the data's checksum was {self.data_checksum}, and is now {other.data_checksum}")
        half = self.task_settings.get("precision") == "bfloat16"
        if not found and (names := changed(self.evidence, other.evidence, half)):
            found.append(f"what the task reads or computes has changed ({names})")
        if not found and (names := changed(self.test_evidence or {}, other.test_evidence or {}, half)):
            found.append(f"the test split has changed since it was opened ({names})")
        return found

    def to_json(self) -> dict[str, Any]:
        plan: dict[str, Any] = asdict(self) | {
            "budget": self.budget and str(self.budget),
            "display": self.display.to_json(),
        }
        for name, group in self.groups.items():
            plan["groups"][name]["axes"] = {setting: axis.to_json() for setting, axis in group.axes.items()}
        heading = ("name", "id", "version", "command", "tracking_uri", "data_checksum", "lasting_warnings")
        del plan["format"]
        return {"format": FORMAT} | {key: plan.pop(key) for key in heading} | {"plan": plan}

    @staticmethod
    def from_json(document: dict[str, Any]) -> "SweepSpec":
        values = {key: value for key, value in document.items() if key != "plan"} | document["plan"]
        values |= {
            "criterion": Criterion(**values["criterion"]),
            "groups": {name: _read_group(group) for name, group in values["groups"].items()},
            "budget": values["budget"] and Budget.parse(values["budget"]),
            "looks": tuple(Look(*look) for look in values["looks"]),
            "task_code": Fingerprint(**values["task_code"]),
            "display": Display.from_json(values["display"]),
        }
        return SweepSpec(**values)


def _read_group(document: dict[str, Any]) -> Group:
    group = Group(**document)
    axes = {name: _read_axis(axis) for name, axis in document["axes"].items()}
    return replace(group, axes=axes, code=Fingerprint(**document["code"]))


def _read_axis(document: Any) -> Axis:
    """An axis from its JSON, with the ends of a range of whole numbers still whole."""
    axis = parse_axis(document)
    return replace(axis, low=document["low"], high=document["high"]) if isinstance(axis, Range) else axis
