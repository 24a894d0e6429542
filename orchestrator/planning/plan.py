"""Turns a user's options into a checked plan, so that every mistake is found before work starts."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bisweep.errors import UnknownName, UsageError
from bisweep.methods import Settings
from bisweep.orchestrator.planning.budget import Budget
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.overrides import build_task, many_values, method_overrides
from bisweep.orchestrator.planning.plugins import code_checksum, load_plugins
from bisweep.orchestrator.search.pruning import prunes_by_default
from bisweep.search_spaces import Choices, MethodSpace, Space, load_space
from bisweep.search_spaces.space import Entry, blaming
from bisweep.settings import Spec
from bisweep.tasks import TASKS, Task

MAX_CONFIGURATIONS = 100_000
SAMPLED_TRIALS = 30

_LIMITS = [
    Spec("steps", int, None, bounds={"at_least": 1}),
    Spec("cost", float, None, bounds={"above": 0}),
    Spec("seeds", int, None, bounds={"at_least": 0, "at_most": 1000}),
    Spec("search", str, None, choices=("grid", "tpe", "random")),
    Spec("trials", int, None, bounds={"at_least": 1}),
    Spec("device", str, None, choices=("auto", "cpu", "cuda")),
    Spec("workers", int, None, bounds={"at_least": 1}),
    Spec("threads", int, None, bounds={"at_least": 1}),
    Spec("checkpoint_seconds", float, None, bounds={"at_least": 0}),
]


@dataclass(frozen=True)
class Plan:
    task: Task
    space: str
    #: One search, and one winner, for each: `bome`, or under `--by`, `bome[eta=0.1]`.
    groups: Mapping[str, MethodSpace]
    budget: Budget
    search: str
    trials: int | None
    prune: bool
    by: str | None
    seeds: int
    controls: bool

    def trials_of(self, group: str) -> int:
        return int(min(self.groups[group].size(), self.trials or math.inf))

    def configurations(self) -> int:
        return sum(map(self.trials_of, self.groups))

    def runs_per_winner(self) -> int:
        """After selection: one for each seed, and as many again with v frozen."""
        return self.seeds * (2 if self.controls and self.task.has_frozen_control else 1)

    def kinds(self) -> dict[str, type[Settings]]:
        """The class behind each name that a run's `method` may hold."""
        controls = {name: type(control) for name, control in self.task.controls().items()}
        return controls | {space.method: type(space.defaults) for space in self.groups.values()}

    def written(self) -> dict[str, Any]:
        """As JSON: all that the results depend on."""
        groups = {
            name: {
                "method": space.method,
                "code": code_checksum(type(space.defaults)),
                "axes": {setting: [value] for setting, value in space.defaults.values().items()}
                | {setting: axis.written() for setting, axis in space.axes.items()},
                "trials": self.trials_of(name),
            }
            for name, space in self.groups.items()
        }
        return {
            "task": self.task.name,
            "task_settings": self.task.values(),
            "task_code": code_checksum(type(self.task)),
            "criterion": self.task.criterion,
            "maximise": self.task.maximise,
            "space": self.space,
            "groups": groups,
            "budget": None if self.task.is_stream else str(self.budget),
            "search": self.search,
            "trials": self.trials,
            "prune": self.prune,
            "by": self.by,
            "seeds": self.seeds,
            "controls": self.controls,
        }


def make_plan(task_name: str, options: Options) -> Plan:
    check_limits(options)
    load_plugins(options.plugins)
    kind = TASKS[task_name]
    space, paper = load_space(kind, options.space), load_space(kind, "paper")
    task = build_task(kind, options.settings, space.task)

    names = (
        options.methods
        if options.methods is not None
        else space.methods or list(space.by_method) or paper.methods
    )
    if not names:
        raise UsageError("--methods names no method")
    defaults = {name: task.configure(name) for name in names}
    space = _override(space, defaults, method_overrides(options.settings))

    sampled = any(space.needs_sampling(*each) for each in defaults.items())
    search = options.search or ("tpe" if sampled else "grid")
    trials = options.trials or (None if search == "grid" else SAMPLED_TRIALS)
    spaces = [space.for_method(*each, grid=search == "grid") for each in defaults.items()]
    _check_points(spaces, trials, search, str(options.space))

    by = options.by or space.by
    budget = choose_budget(task, options, space.steps or paper.steps)
    seeds = next(each for each in (options.seeds, space.seeds, paper.seeds, 5) if each is not None)
    prune = prunes_by_default(task, defaults, budget, search) if options.prune is None else options.prune
    if prune and task.is_stream:
        raise UsageError(f"{task.name} cannot be pruned: its score is known only at the end of the stream")
    return Plan(
        task, space.name, _groups(spaces, by), budget, search, trials, prune, by, seeds, options.controls
    )


def check_limits(options: Options) -> None:
    for spec in _LIMITS:
        if (given := getattr(options, spec.name)) is not None:
            spec.check(given)


def choose_budget(task: Task, options: Options, default_steps: int | None) -> Budget:
    if options.steps and options.cost:
        raise UsageError("give --steps or --cost, not both")
    if task.is_stream and (options.steps or options.cost):
        settings = ", ".join(f"task.{name}" for name in task.specs())
        print(f"warning: {task.name} is one pass, whatever the budget; see {settings}", file=sys.stderr)
    return Budget(options.cost, "passes") if options.cost else Budget(options.steps or default_steps or 1)


def _override(space: Space, defaults: Mapping[str, Settings], overrides: Mapping[str, Any]) -> Space:
    # `bome.eta` is applied after `eta`, and so wins.
    for key in sorted(overrides, key=lambda key: "." in key):
        method, _, name = key.rpartition(".")
        origin = f"--set {key}"
        with blaming(origin):
            if method and method not in defaults:
                raise UnknownName("method of this sweep", method, [*defaults, "task"])
            candidates = {method: defaults[method]} if method else defaults
            for owner in _owners(candidates, name):
                values = many_values(defaults[owner].spec(name), overrides[key])
                space = space.with_axis(owner, name, Entry(Choices(values), origin))
    return space


def _owners(methods: Mapping[str, Settings], setting: str) -> list[str]:
    owners = [name for name, method in methods.items() if setting in method.specs()]
    if not owners:
        known = {name for method in methods.values() for name in method.specs()}
        raise UnknownName(f"{'/'.join(methods)} setting", setting, known)
    return owners


def _check_points(spaces: Sequence[MethodSpace], trials: int | None, search: str, origin: str) -> None:
    total = sum(space.size() if search == "grid" else trials or 0 for space in spaces)
    if total > MAX_CONFIGURATIONS:
        raise UsageError(
            f"the search has {total:,.0f} configurations, and the limit is {MAX_CONFIGURATIONS:,}. "
            "Narrow it, or sample it with --search random --trials N"
        )
    for space in spaces:
        # Every axis is in range by now; a multiple, or a method's own check, may still object.
        with blaming(f"{origin}: {space.method}"):
            for _, point in zip(range(MAX_CONFIGURATIONS), space.grid(), strict=False):
                space.settings(point)


def _groups(spaces: Sequence[MethodSpace], by: str | None) -> dict[str, MethodSpace]:
    if by is None:
        return {space.method: space for space in spaces}
    with blaming("--by"):
        _owners({space.method: space.defaults for space in spaces}, by)
    return {name: part for space in spaces for name, part in space.split(by).items()}
