"""Reads search spaces from TOML: the built-in ones by name, and a user's by path."""

import reprlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bisweep.errors import UnknownName, UsageError
from bisweep.limits import SWEEP_LIMITS
from bisweep.search_spaces.axes import Multiple, parse_axis
from bisweep.search_spaces.space import DEFAULT, Entry, Space, blaming
from bisweep.settings import Spec
from bisweep.tasks import Task

FORMAT = 1
BUILT_IN = Path(__file__).parent

_SCALARS = {
    "format": Spec("format", int, None, bounds={"at_least": 1}),
    "description": Spec("description", str, None),
    "base": Spec("base", str, None),
    "by": Spec("by", str, None),
    "auto": Spec("auto", bool, None),
    "repeated_trials": Spec("repeated_trials", int, None, bounds={"at_least": 1}),
    **SWEEP_LIMITS,
}
_KEYS = (*_SCALARS, "methods", "task", "shared", "method")


def built_in_spaces(task: type[Task]) -> dict[str, Path]:
    """The files of `task`'s spaces, by name. Its own hides its family's, which hides the generic one."""
    folders = ("generic", task.family, task.name)
    return {path.stem: path for folder in folders for path in sorted((BUILT_IN / folder).glob("*.toml"))}


def load_space(task: type[Task], name_or_path: str | Path) -> Space:
    """The built-in space for `task` that `name_or_path` names, or else the TOML file there."""
    known = built_in_spaces(task)
    if str(name_or_path) in known:
        return _read(task, known[str(name_or_path)])
    path = Path(name_or_path).expanduser()
    if path.exists() or path.suffix or len(path.parts) > 1:
        return _read(task, path)
    raise UnknownName(f"{task.name} space", str(name_or_path), known)


def _read(task: type[Task], path: Path) -> Space:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the search space {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} nests its brackets too deeply") from None
    if not document:
        raise UsageError(f"the search space {path} is empty")

    with blaming(str(path)):
        scalars: dict[str, Any] = {
            key: spec.check(document[key]) for key, spec in _SCALARS.items() if key in document
        }
        if scalars.pop("format", FORMAT) > FORMAT:
            raise UsageError(f"format {document['format']} is from a newer bisweep; this one reads {FORMAT}")
        if unknown := min(document.keys() - _KEYS, default=None):
            if any(unknown in method.specs() for method in task.methods().values()):
                raise UsageError(f"{unknown} belongs under [shared]")
            raise UnknownName("key", unknown, _KEYS)
        if len(budgets := [key for key in ("steps", "cost", "seconds") if key in scalars]) > 1:
            raise UsageError(f"give {budgets[0]} or {budgets[1]}, not both")
        base = scalars.pop("base", None)
        space = Space(
            path.stem,
            methods=_method_names(task, document.get("methods", [])),
            task=_task_settings(task, _table(document, "task")),
            shared=_shared_entries(task, path, _table(document, "shared")),
            by_method=_method_entries(task, path, _table(document, "method")),
            **scalars,
        )
        return space.over(_read(task, _base_path(task, base))) if base else space


def _base_path(task: type[Task], base: str) -> Path:
    with_folders = {f"{path.parent.name}/{path.stem}": path for path in BUILT_IN.glob("*/*.toml")}
    known = built_in_spaces(task) | with_folders
    if base not in known:
        raise UnknownName("base", base, known)
    return known[base]


def _table(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    table = parent.get(key, {})
    if not isinstance(table, Mapping):
        raise UsageError(f"{key} must be a table, not {reprlib.repr(table)}")
    return table


def _method_names(task: type[Task], names: Any) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"methods must be a list of names, not {reprlib.repr(names)}")
    with blaming("methods"):
        for name in names:
            task.method(name)
    return names


def _task_settings(task: type[Task], table: Mapping[str, Any]) -> dict[str, Any]:
    with blaming("task"):
        return {name: task.spec(name).check(value) for name, value in table.items()}


def _shared_entries(task: type[Task], path: Path, table: Mapping[str, Any]) -> dict[str, Entry]:
    known = {name for method in task.methods().values() for name in method.specs()}
    return _entries(path, "shared", table, known)


def _method_entries(task: type[Task], path: Path, tables: Mapping[str, Any]) -> dict[str, dict[str, Entry]]:
    entries = {}
    for method in tables:
        with blaming(f"method.{method}"):
            known, table = set(task.method(method).specs()), _table(tables, method)
        entries[method] = _entries(path, f"method.{method}", table, known)
    return entries


def _entries(path: Path, section: str, table: Mapping[str, Any], known: set[str]) -> dict[str, Entry]:
    entries = {}
    for name, written in table.items():
        with blaming(f"{section}.{name}"):
            if name not in known:
                raise UnknownName("setting", name, known)
            axis = parse_axis(written)
            if isinstance(axis, Multiple) and axis.of not in (DEFAULT, *known):
                raise UnknownName("setting", axis.of, known)
        entries[name] = Entry(axis, f"{path}: {section}.{name}")
    return entries
