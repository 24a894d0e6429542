"""A sweep's plan as it is stored: all that its results depend on. Reading it needs no code of the user's."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from bisweep.orchestrator.planning.budget import Budget
from bisweep.orchestrator.record.fingerprint import Fingerprint
from bisweep.search_spaces import Axis, Range, parse_axis
from bisweep.settings import Value
from bisweep.tasks import TASKS, Task
from bisweep.tasks.display import Display

#: Format 1 has a checksum for a user's class, and None for a built-in.
Code = Fingerprint | str | None


@dataclass(frozen=True)
class Group:
    """One search with one winner: `bome`, or under `--by`, `bome[eta=0.1]`."""

    method: str
    #: For every setting. One that is not searched has its single value.
    axes: dict[str, Axis]
    trials: int
    #: The method's published name, if it has one.
    title: str = ""
    code: Code = None
    #: How often an edit of the method has had its runs made again.
    edition: int = 0


@dataclass(frozen=True)
class Outline:
    task: str
    task_settings: dict[str, Value]
    criterion: str
    maximise: bool
    space: str
    groups: dict[str, Group]
    #: None for a stream, which sets its own length.
    budget: Budget | None
    #: `grid`, `tpe`, `random`, or `tune` for trials that the user's own Tune experiment ran.
    search: str
    trials: int | None
    prune: bool
    by: str | None
    seeds: int
    controls: bool
    task_code: Code = None
    #: True for the space `auto`: the first round fills the space, and the best trials run on further seeds.
    confirm: bool = False
    #: The classes of a user's own sampler and pruner.
    sampler: str | None = None
    pruner: str | None = None
    #: Format 1's TPE had rounds of 10. Otherwise their sizes follow from the number of trials.
    round_size: int | None = None
    #: Why a method that was asked for cannot run on the task.
    left_out: dict[str, str] = field(default_factory=dict)
    #: How the task has its results shown.
    display: Display = field(default_factory=Display)

    def written(self) -> dict[str, Any]:
        document: dict[str, Any] = asdict(self) | {
            "budget": self.budget and str(self.budget),
            "display": self.display.written(),
        }
        for name, group in self.groups.items():
            document["groups"][name]["axes"] = {
                setting: axis.written() for setting, axis in group.axes.items()
            }
        return document

    @staticmethod
    def read(document: dict[str, Any]) -> "Outline":
        document = document if "display" in document else _with_built_in_display(document)
        groups = {
            name: Group(
                **group
                | {
                    "axes": {key: _axis(axis) for key, axis in group["axes"].items()},
                    "code": _code(group["code"]),
                }
            )
            for name, group in document["groups"].items()
        }
        budget = document["budget"] and Budget.parse(document["budget"])
        parsed = {"groups": groups, "budget": budget, "task_code": _code(document["task_code"])}
        parsed["display"] = Display.read(document["display"])
        complete: dict[str, Any] = {"round_size": 10, **document, **parsed}
        return Outline(**complete)


def _with_built_in_display(document: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no titles and no display. A user's task gets that of a built-in with its criterion."""
    alike = (kind for kind in TASKS.values() if kind.criterion == document["criterion"])
    task = TASKS.get(document["task"]) or next(alike, Task)
    groups = {}
    for name, group in document["groups"].items():
        built_in = group["code"] is None and task.methods().get(group["method"])
        groups[name] = {"title": built_in.title if built_in else ""} | group
    return document | {"groups": groups, "display": task.display.written()}


def _code(written: Any) -> Code:
    return Fingerprint(**written) if isinstance(written, dict) else written


def _axis(written: Any) -> Axis:
    """The ends of a range of whole numbers stay whole."""
    axis = parse_axis(written)
    return replace(axis, low=written["low"], high=written["high"]) if isinstance(axis, Range) else axis
