"""Turns a user's options into a checked plan, so that every mistake is found before work starts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from bisweep.errors import UsageError, note
from bisweep.limits import MOST_CONFIGURATIONS
from bisweep.orchestrator.planning.budget import Budget, choose_budget
from bisweep.orchestrator.planning.options import Options, names_in
from bisweep.orchestrator.planning.overrides import (
    build_task,
    method_overrides,
    outranked_defaults,
    overridden,
    owners,
)
from bisweep.orchestrator.planning.plugins import load_plugins
from bisweep.orchestrator.record.fingerprint import Fingerprint
from bisweep.orchestrator.record.outline import Group, Outline
from bisweep.orchestrator.record.trial import digest
from bisweep.search_spaces import Choices, MethodSpace, Range, Space, load_space
from bisweep.search_spaces.space import blaming
from bisweep.settings import Settings
from bisweep.tasks import TASKS, Task

SAMPLED_TRIALS = 30
#: On a shorter budget the first rung would judge runs on a handful of steps.
SHORTEST_PRUNED_BUDGET = 200
#: Of a space that is sampled, this many points are checked in advance.
POINTS_CHECKED = 256


@dataclass(frozen=True)
class Plan:
    """An outline, with the objects that carry it out."""

    outline: Outline
    task: Task
    #: By group.
    spaces: Mapping[str, MethodSpace]
    budget: Budget
    #: Identifies what was asked for, but neither code nor a setting that nobody named.
    request: str = ""
    #: The same, but for the methods and the number of seeds.
    request_of_any_methods: str = ""

    def configurations(self) -> int:
        return sum(group.trials for group in self.outline.groups.values())

    def runs_per_winner(self) -> int:
        """After selection: one for each seed, and as many again with v frozen."""
        return self.outline.seeds * (2 if self.outline.controls and self.task.has_frozen_control else 1)

    def kinds(self) -> dict[str, type[Settings]]:
        """The class behind each name that a run's `method` may hold."""
        controls = {name: type(control) for name, control in self.task.controls().items()}
        return controls | {space.method: type(space.defaults) for space in self.spaces.values()}

    def examples(self) -> dict[str, Settings]:
        """For each method, a configuration that the search might try: its defaults, but for listed values."""
        examples = {}
        for space in self.spaces.values():
            listed = _listed(space)
            examples[space.method] = space.defaults.create(listed.settings(next(listed.grid())))
        return examples

    def without(self, reasons: Mapping[str, str]) -> "Plan":
        """With these methods left out."""
        spaces = {name: space for name, space in self.spaces.items() if space.method not in reasons}
        groups = {name: self.outline.groups[name] for name in spaces}
        left_out = self.outline.left_out | dict(reasons)
        return replace(self, spaces=spaces, outline=replace(self.outline, groups=groups, left_out=left_out))


def make_plan(task_name: str, options: Options) -> Plan:
    load_plugins(options.plugins)
    kind = TASKS[task_name]
    space, paper = load_space(kind, options.space or "paper"), load_space(kind, "paper")
    task = build_task(kind, options.settings, space.task)
    defaults = {name: task.configure(name) for name in method_names(kind, options.methods, space)}
    space = overridden(space, defaults, options.settings)
    budget = choose_budget(task, options, space, paper)

    search = _choose_search(options, space, defaults)
    trials = options.trials or space.trials or (None if search == "grid" else SAMPLED_TRIALS)
    cost = budget.amount if budget.unit == "passes" and not task.is_stream else None
    by = options.by or space.by
    whole = [space.for_method(*each, grid=search == "grid", cost=cost) for each in defaults.items()]
    _check_size(whole, trials, by, search)
    # A method may refuse a corner of `auto`'s ranges, which the search then passes over.
    _check_points(
        [_listed(each) if space.auto else each for each in whole], trials, str(options.space or "paper")
    )
    spaces = _split(whole, by)
    for name, method in defaults.items():
        for text in outranked_defaults(task, name, method, set(space.by_method.get(name, ()))):
            note(text)

    outline = outline_of(
        task,
        spaces,
        budget,
        space=space.name,
        search=search,
        trials=trials,
        prune=_prunes(task, options, list(defaults), budget, search),
        by=by,
        seeds=next(each for each in (options.seeds, space.seeds, paper.seeds, 5) if each is not None),
        controls=options.controls,
        confirm=bool(space.auto),
        **_optuna_classes(options),
    )
    return Plan(outline, task, spaces, budget, *_requests(outline, task, space, options))


def method_names(task: type[Task], asked: Sequence[str] | None, space: Space) -> list[str]:
    if asked is None:
        every = list(task.methods()) if space.auto else []
        return list(space.methods or every or space.by_method or load_space(task, "paper").methods)
    if not names_in(asked):
        raise UsageError("--methods names no method")
    return names_in(asked)


def outline_of(task: Task, spaces: Mapping[str, MethodSpace], budget: Budget, **choices: Any) -> Outline:
    code = {kind: Fingerprint.of(kind) for kind in {type(space.defaults) for space in spaces.values()}}
    groups = {
        name: Group(
            space.method,
            {setting: Choices((value,)) for setting, value in space.defaults.values().items()}
            | dict(space.axes),
            int(min(space.size(), choices["trials"] or math.inf)),
            type(space.defaults).title,
            code[type(space.defaults)],
        )
        for name, space in spaces.items()
    }
    return Outline(
        task.name,
        task.values(),
        task.criterion,
        task.maximise,
        groups=groups,
        budget=None if task.is_stream else budget,
        task_code=Fingerprint.of(type(task)),
        display=task.display,
        **choices,
    )


def _choose_search(options: Options, space: Space, defaults: Mapping[str, Settings]) -> str:
    if options.sampler is not None and options.search not in (None, "tpe"):
        raise UsageError(f"give a sampler or search={options.search!r}, not both")
    if space.auto and options.search == "grid":
        raise UsageError("the space auto has no grid; search it with tpe or random, or name another --space")
    sampled = options.sampler is not None or any(space.needs_sampling(*each) for each in defaults.items())
    return options.search or ("tpe" if sampled else "grid")


def _prunes(task: Task, options: Options, methods: Sequence[str], budget: Budget, search: str) -> bool:
    if options.pruner is not None and options.prune is False:
        raise UsageError("give a pruner or prune=False, not both")
    if (options.prune or options.pruner is not None) and task.is_stream:
        raise UsageError(f"{task.name} cannot be pruned: its score is known only at the end of the stream")
    if options.prune is not None or options.pruner is not None:
        return options.prune is not False
    # By default, only where benchmarks/pruning.py has shown it safe.
    long_enough = budget.unit == "steps" and budget.amount >= SHORTEST_PRUNED_BUDGET
    return search == "grid" and long_enough and all(method in task.prunes_safely for method in methods)


def _optuna_classes(options: Options) -> dict[str, str | None]:
    from bisweep.orchestrator.search.study import checked_pruner, checked_sampler  # `list` needs no Optuna

    return {"sampler": checked_sampler(options.sampler), "pruner": checked_pruner(options.pruner)}


def _check_size(spaces: Sequence[MethodSpace], trials: int | None, by: str | None, search: str) -> None:
    total = 0.0
    for space in spaces:
        groups = len(getattr(space.axes.get(by or ""), "values", [None]))
        points = space.size() / groups if search == "grid" else math.inf
        total += groups * min(points, trials or math.inf)
    if total > MOST_CONFIGURATIONS:
        raise UsageError(
            f"the search has {total:,.0f} configurations, and the limit is {MOST_CONFIGURATIONS:,}. "
            + ("Lower --trials" if trials else "Narrow it, or sample it with --trials N")
        )


def _listed(space: MethodSpace) -> MethodSpace:
    """With the defaults in place of its ranges."""
    return replace(
        space, axes={name: axis for name, axis in space.axes.items() if not isinstance(axis, Range)}
    )


def _check_points(spaces: Sequence[MethodSpace], trials: int | None, origin: str) -> None:
    """Every axis is in range by now; a multiple, or a method's own check, may still object."""
    for space in spaces:
        with blaming(f"{origin}: {space.method}"):
            for point in _points_to_check(space, trials):
                space.settings(point)


def _points_to_check(space: MethodSpace, trials: int | None) -> Iterator[Mapping[str, Any]]:
    if not trials:
        return space.grid()
    return islice(space.corners(), POINTS_CHECKED)


def _split(spaces: Sequence[MethodSpace], by: str | None) -> dict[str, MethodSpace]:
    if by is None:
        return {space.method: space for space in spaces}
    with blaming("--by"):
        owners({space.method: space.defaults for space in spaces}, by)
    return {name: part for space in spaces for name, part in space.split(by).items()}


def _requests(outline: Outline, task: Task, space: Space, options: Options) -> tuple[str, str]:
    methods = list(dict.fromkeys(group.method for group in outline.groups.values()))
    tables = [space.shared, *(space.by_method.get(method, {}) for method in methods)]
    axes = [{name: entry.axis.written() for name, entry in table.items()} for table in tables]
    changed = {name: value for name, value in task.values().items() if value != task.spec(name).default}
    keys = ("task", "space", "search", "trials", "prune", "by", "controls", "sampler", "pruner")
    shared = [changed, str(outline.budget), [getattr(outline, key) for key in keys]]
    given = {key: str(value) for key, value in method_overrides(options.settings).items()}
    return digest([shared, outline.seeds, methods, axes]), digest([shared, given, axes[0]])
