"""`--set name=value`: settings given on the command line, or as a dictionary from Python."""

from collections.abc import Iterable, Mapping
from typing import Any

from bisweep.methods import UsageError
from bisweep.search_spaces.space import blaming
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
    values = tuple(one_value(spec, each) for each in (given if isinstance(given, Iterable) else [given]))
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


def method_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: given for key, given in overrides.items() if not key.startswith(TASK_PREFIX)}
