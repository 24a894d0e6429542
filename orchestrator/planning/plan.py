"""Turns a user's options into a checked plan, so that every mistake is found before work starts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from bisweep.errors import UsageError
from bisweep.limits import MOST_CONFIGURATIONS
from bisweep.log import logger
from bisweep.orchestrator.codehash.fingerprint import fingerprint
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.options import Options, names_in
from bisweep.orchestrator.model.run import digest
from bisweep.orchestrator.model.spec import ADAPTIVE_LOOKS, ALPHA, Group, Look, SweepSpec
from bisweep.orchestrator.planning.direction import criterion_of
from bisweep.orchestrator.planning.optuna_parts import describe_pruner, describe_sampler
from bisweep.orchestrator.planning.overrides import (
    build_task,
    method_overrides,
    outranked_defaults,
    overridden,
    owners,
)
from bisweep.orchestrator.planning.plugins import load_plugins
from bisweep.orchestrator.planning.step_cost import StepCosts
from bisweep.orchestrator.store.upgrade import format_2_axes
from bisweep.search_spaces import load_space
from bisweep.search_spaces.axes import Choices, Range
from bisweep.search_spaces.method_space import MethodSpace
from bisweep.search_spaces.shortlist import with_shortlist
from bisweep.search_spaces.space import Space, blaming
from bisweep.settings import Settings
from bisweep.tasks import TASKS, Task

SAMPLED_TRIALS = 30
DEFAULT_SEEDS = 5
#: On a shorter budget the first rung would judge runs on a handful of steps.
SHORTEST_PRUNED_BUDGET = 200
#: Of a space that is sampled, this many points are checked in advance.
POINTS_CHECKED = 256


@dataclass(frozen=True)
class Plan:
    """A sweep's stored description, with what was asked for and the live objects that carry it out."""

    spec: SweepSpec
    options: Options
    task: Task
    #: By group.
    spaces: Mapping[str, MethodSpace]
    budget: Budget
    #: The passes by which `auto` limits whole numbers; None where it leaves them at their defaults.
    cost: float | None = None
    #: Identifies what was asked for, but neither code nor a setting that nobody named.
    request: str = ""
    #: The same, but for the methods, the number of seeds and the score.
    request_of_any_methods: str = ""
    #: For the user, once the plan is carried out.
    notes: Sequence[str] = ()

    def kinds(self) -> dict[str, type[Settings]]:
        """The class of each method, and of each of the task's own controls, by name."""
        controls = {name: type(control) for name, control in self.task.controls().items()}
        return controls | {space.method: type(space.defaults) for space in self.spaces.values()}

    def examples(self) -> dict[str, Settings]:
        """For each method, a configuration that the search might try: its defaults, but for listed values."""
        examples = {}
        for space in self.spaces.values():
            listed = _listed(space)
            examples[space.method] = listed.configuration(next(listed.grid()))
        return examples

    def plain_method(self) -> Settings:
        """A method for a learner that takes no step. BOME asks nothing of a problem's size."""
        return (
            self.task.configure("bome")
            if "bome" in self.task.methods()
            else next(iter(self.examples().values()))
        )

    @cached_property
    def step_costs(self) -> StepCosts:
        return StepCosts(self.task, self.budget, self.plain_method())

    def without(self, reasons: Mapping[str, str]) -> "Plan":
        """The plan with these methods left out."""
        spaces = {name: space for name, space in self.spaces.items() if space.method not in reasons}
        groups = {name: self.spec.groups[name] for name in spaces}
        left_out = self.spec.left_out | dict(reasons)
        return replace(self, spaces=spaces, spec=replace(self.spec, groups=groups, left_out=left_out))


def make_plan(
    task_name: str, options: Options, *, comparing: bool = False, stored: SweepSpec | None = None
) -> Plan:
    """Plan a sweep, with `compare`'s defaults if `comparing`.

    A `stored` sweep that it is to go on with has a say in what the options leave open.
    """
    load_plugins(options.plugins)
    kind, space_name = TASKS[task_name], options.space or ("auto" if comparing else "paper")
    space, paper = load_space(kind, space_name), load_space(kind, "paper")
    task = build_task(kind, options.settings, space.task)
    protocol = stored.protocol if stored else SweepSpec.protocol
    comparing, by_name = comparing and protocol > 1, not space.auto or protocol == 1
    defaults = {name: _defaults(task, name, by_name) for name in method_names(kind, options.methods, space)}
    space = overridden(space, defaults, options.settings)
    budget = choose_budget(task, options, space, paper)

    looks = (Look(options.searches or 1, ALPHA),) if options.searches or not comparing else ADAPTIVE_LOOKS
    search = _choose_search(options, space, defaults)
    usual_trials = options.trials or space.trials or (None if search == "grid" else SAMPLED_TRIALS)
    # A look at the first of several stored searches must not make them all longer.
    is_repeated = looks[0].searches > 1 or (stored and stored.is_repeated)
    trials = options.trials or (is_repeated and space.repeated_trials) or usual_trials
    if stored and space.auto and not options.trials:
        trials = max(trials or 0, stored.trials or 0)

    # Under a budget of seconds, the space's own passes give the scale of the whole numbers.
    cost = (budget.passes or space.cost) if budget.charges_for_work and not task.is_stream else None
    whole = [space.for_method(*pair, grid=search == "grid", cost=cost) for pair in defaults.items()]
    if space.auto and by_name:
        whole = [_as_in_format_2(part, space) for part in whole]
    by = names_in(options.by or space.by or ())
    _check_size(whole, trials, by, search, looks[-1].searches)
    # A method may refuse a corner of `auto`'s ranges, which the search then passes over.
    _check_points([_listed(part) if space.auto else part for part in whole], trials, str(space_name))
    spaces = _split(whole, by)

    spec = describe(
        task,
        spaces,
        budget,
        criterion=criterion_of(kind, _retrains(task, options, comparing)),
        space=space.name,
        search=search,
        auto=bool(space.auto),
        protocol=protocol,
        trials=trials,
        looks=looks,
        prune=_prunes(task, options, list(defaults), budget, search),
        by=",".join(by) or None,
        seeds=next(n for n in (options.seeds, space.seeds, paper.seeds, DEFAULT_SEEDS) if n is not None),
        controls=options.controls,
        sampler=describe_sampler(options.sampler),
        pruner=describe_pruner(options.pruner),
    )
    requests = _requests(replace(spec, trials=usual_trials), task, space, options)
    notes: list[str] = []
    for name, method in defaults.items():
        chosen = {*space.by_method.get(name, ()), *(task.method_defaults.get(name, ()) if by_name else ())}
        notes += outranked_defaults(task, name, method, chosen)
    return Plan(spec, options, task, spaces, budget, cost, *requests, notes)


def choose_budget(task: Task, options: Options, *spaces: Space) -> Budget:
    """The user's budget, or that of the first space that has one."""
    if task.is_stream and (options.steps or options.cost or options.seconds):
        settings = ", ".join(f"task.{name}" for name in task.specs())
        logger.warning("%s is one pass, whatever the budget; see %s", task.name, settings)
    return Budget.first_in(options, *spaces)


def method_names(task: type[Task], asked: Sequence[str] | None, space: Space) -> list[str]:
    if asked is None:
        every = list(task.methods()) if space.auto else []
        return list(space.methods or every or space.by_method or load_space(task, "paper").methods)
    if not names_in(asked):
        raise UsageError("--methods names no method")
    return with_shortlist(names_in(asked), task)


def describe(task: Task, spaces: Mapping[str, MethodSpace], budget: Budget, **choices: Any) -> SweepSpec:
    """The stored description of a sweep over these spaces. `choices` are its other fields."""
    code = {kind: fingerprint(kind) for kind in {type(space.defaults) for space in spaces.values()}}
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
    return SweepSpec(
        task=task.name,
        task_settings=task.values(),
        groups=groups,
        budget=None if task.is_stream else budget,
        task_code=fingerprint(type(task)),
        display=task.display,
        **choices,
    )


def _defaults(task: Task, name: str, by_name: bool) -> Settings:
    """The method at the centre of its search. Unless `by_name`, a copy of it would get the same."""
    named = task.configure(name)
    if by_name:
        return named
    own = {spec.name: spec.default for spec in named.specs().values() if spec.default is not None}
    # Both rates move θ, so one tells the scale of the other.
    implied = {"theta_lr": task.shared_defaults["inner_lr"]} if "inner_lr" in task.shared_defaults else {}
    shared = {
        setting: value
        for setting, value in {**implied, **task.shared_defaults}.items()
        if setting in named.specs() and not named.spec(setting).insist
    }
    return named.create(named.values() | own | shared)


def _as_in_format_2(part: MethodSpace, space: Space) -> MethodSpace:
    given = {name: part.axes[name] for name in space.entries(part.method, part.defaults)}
    return replace(part, axes=dict(sorted((format_2_axes(part.axes) | given).items())))


def _retrains(task: Task, options: Options, comparing: bool) -> bool:
    if options.score == "own" or not (options.score or comparing):
        return False
    if options.score and not task.retraining():
        raise UsageError(f"--score retrained: {task.name} has no inner problem to solve again")
    return bool(task.retraining())


def _choose_search(options: Options, space: Space, defaults: Mapping[str, Settings]) -> str:
    if options.sampler is not None and options.search not in (None, "tpe"):
        raise UsageError(f"give a sampler or search={options.search!r}, not both")
    if space.auto and options.search == "grid":
        raise UsageError("the space auto has no grid; search it with tpe or random, or name another --space")
    sampled = options.sampler is not None or any(space.needs_sampling(*pair) for pair in defaults.items())
    return options.search or ("tpe" if sampled else "grid")


def _prunes(task: Task, options: Options, methods: Sequence[str], budget: Budget, search: str) -> bool:
    if options.pruner is not None and options.prune is False:
        raise UsageError("give a pruner or prune=False, not both")
    if (options.prune or options.pruner is not None) and task.is_stream:
        raise UsageError(f"{task.name} cannot be pruned: its score is known only at the end of the stream")
    if options.prune is not None or options.pruner is not None:
        return options.prune is not False
    # By default, only where benchmarks/pruning.py has shown it safe.
    long_enough = not budget.charges_for_work and budget.amount >= SHORTEST_PRUNED_BUDGET
    return search == "grid" and long_enough and all(method in task.prunes_safely for method in methods)


def _check_size(
    spaces: Sequence[MethodSpace], trials: int | None, by: Sequence[str], search: str, searches: int
) -> None:
    total = 0.0
    for space in spaces:
        groups = math.prod(len(getattr(space.axes.get(name), "values", [None])) for name in by)
        points = space.size() / groups if search == "grid" else math.inf
        total += searches * groups * min(points, trials or math.inf)
    if total > MOST_CONFIGURATIONS:
        advice = "Lower --trials" if trials else "Narrow it, or sample it with --trials N"
        raise UsageError(
            f"the search has up to {total:,.0f} configurations, and the limit is {MOST_CONFIGURATIONS:,}. "
            + (f"{advice}, or lower --searches" if searches > 1 else advice)
        )


def _listed(space: MethodSpace) -> MethodSpace:
    """The space with the defaults in place of its ranges."""
    return replace(
        space, axes={name: axis for name, axis in space.axes.items() if not isinstance(axis, Range)}
    )


def _check_points(spaces: Sequence[MethodSpace], trials: int | None, origin: str) -> None:
    """Build some points. Every axis is in range by now, but a multiple or a method's own check may object."""
    for space in spaces:
        with blaming(f"{origin}: {space.method}"):
            for point in _points_to_check(space, trials):
                space.configuration(point)


def _points_to_check(space: MethodSpace, trials: int | None) -> Iterator[Mapping[str, Any]]:
    return islice(space.corners(), POINTS_CHECKED) if trials else space.grid()


def _split(spaces: Sequence[MethodSpace], by: Sequence[str]) -> dict[str, MethodSpace]:
    with blaming("--by"):
        for name in by:
            owners({space.method: space.defaults for space in spaces}, name)
    return {name: part for space in spaces for name, part in space.split(by).items()}


def _requests(spec: SweepSpec, task: Task, space: Space, options: Options) -> tuple[str, str]:
    """The digests by which a command with no `--out` finds its folder again, in every release."""
    methods = list(dict.fromkeys(group.method for group in spec.groups.values()))
    tables = [space.shared, *(space.by_method.get(method, {}) for method in methods)]
    axes = [{name: entry.axis.to_json() for name, entry in table.items()} for table in tables]
    changed = {name: value for name, value in task.values().items() if value != task.spec(name).default}
    choices = [spec.task, spec.space, spec.search, spec.trials, spec.prune, spec.by, spec.controls]
    classes = [part and part["class"] for part in (spec.sampler, spec.pruner)]
    shared = [changed, str(spec.budget), choices + classes]
    given = {key: str(value) for key, value in method_overrides(options.settings).items()}
    score = ["retrained"] if spec.criterion.retrained else []
    return digest([shared, spec.seeds, methods, axes, *score]), digest([shared, given, axes[0]])
