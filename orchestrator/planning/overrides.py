"""`--set name=value`: settings given on the command line, or as a dictionary from Python."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

from bisweep.errors import UnknownName
from bisweep.methods import Settings, UsageError
from bisweep.search_spaces.axes import Choices
from bisweep.search_spaces.method_space import show
from bisweep.search_spaces.space import Entry, Space, blaming
from bisweep.settings import Spec, Value
from bisweep.tasks import Task

TASK_PREFIX = "task."


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not (name.strip() and equals):
            raise UsageError(f"--set {assignment}: write it as name=value")
        if name.strip() in parsed:
            raise UsageError(f"--set {name} is given twice; in a sweep, list its values as {name}=a,b")
        parsed[name.strip()] = text
    return parsed


def one_value(spec: Spec, given: Any) -> Value:
    return spec.parse(given) if isinstance(given, str) else spec.check(given)


def many_values(spec: Spec, given: Any) -> tuple[Value, ...]:
    if isinstance(given, str):
        given = [text.strip() for text in given.split(",")]
    values = tuple(one_value(spec, value) for value in (given if isinstance(given, Iterable) else [given]))
    if not values:
        raise UsageError("the list is empty")
    return values


def build_task(kind: type[Task], overrides: Mapping[str, Any], defaults: Mapping[str, Value]) -> Task:
    values = dict(defaults)
    for key, given in overrides.items():
        if key.startswith(TASK_PREFIX):
            name = key.removeprefix(TASK_PREFIX)
            with blaming(f"--set {key}"):
                values[name] = one_value(kind.spec(name), given)
    return kind.create(values)


def task_variants(kind: type[Task], overrides: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The overrides for each combination of the task's listed settings, keyed like `task[noise=0.2]`."""
    listed = {}
    for name, spec in kind.specs().items():
        given = overrides.get(key := TASK_PREFIX + name)
        is_free_text = (
            isinstance(given, str) and spec.kind is str and not spec.choices
        )  # its commas are its own
        if given is not None and not is_free_text:
            with blaming(f"--set {key}"):
                listed[name] = tuple(dict.fromkeys(many_values(spec, given)))
    variants = {}
    for values in product(*listed.values()):
        chosen = dict(zip(listed, values, strict=True))
        label = ",".join(f"{name}={show(value)}" for name, value in chosen.items() if len(listed[name]) > 1)
        settings = {**overrides, **{TASK_PREFIX + name: value for name, value in chosen.items()}}
        variants[f"{kind.name}[{label}]" if label else kind.name] = settings
    return variants


def method_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: given for key, given in overrides.items() if not key.startswith(TASK_PREFIX)}


def overridden(space: Space, defaults: Mapping[str, Settings], given: Mapping[str, Any]) -> Space:
    overrides = method_overrides(given)
    # `bome.eta` is applied after `eta`, and so wins.
    for key in sorted(overrides, key=lambda key: "." in key):
        method, _, name = key.rpartition(".")
        origin = f"--set {key}"
        with blaming(origin):
            if method and method not in defaults:
                raise UnknownName("method of this sweep", method, [*defaults, "task"])
            for owner in owners({method: defaults[method]} if method else defaults, name):
                values = many_values(defaults[owner].spec(name), overrides[key])
                space = space.with_axis(owner, name, Entry(Choices(values), origin))
    return space


def owners(methods: Mapping[str, Settings], setting: str) -> list[str]:
    found = [name for name, method in methods.items() if setting in method.specs()]
    if not found:
        known = {name for method in methods.values() for name in method.specs()}
        raise UnknownName(f"{'/'.join(methods)} setting", setting, known)
    return found


def outranked_defaults(task: Task, name: str, method: Settings, given: Collection[str]) -> Iterator[str]:
    """A note for each default that a user's method declares, and that the task's shared default replaces."""
    bases = [base for base in type(method).__mro__ if not base.__module__.startswith("bisweep.")]
    declared = {setting for base in bases for setting in inspect.get_annotations(base)}
    chosen = set(given)
    for setting, spec in method.specs().items():
        if setting in declared - chosen and spec.default not in (None, value := getattr(method, setting)):
            yield (
                f"{task.name}'s default {setting}, {value}, takes the place of {name}'s own, {spec.default}. "
                f"To keep yours, declare it as setting({spec.default!r}, insist=True)"
            )
