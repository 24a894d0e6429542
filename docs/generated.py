"""Fills the reference pages from the code. A line such as `<!-- commands -->` is replaced by its text."""

import argparse
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from importlib import import_module
from typing import Any

from bisweep.methods import METHODS, Settings
from bisweep.orchestrator import sweep
from bisweep.orchestrator.cli.parser import parser
from bisweep.orchestrator.model.options import Options
from bisweep.settings import Spec
from bisweep.tasks import TASKS

PACKAGES = (
    "orchestrator",
    "orchestrator.report",
    "methods",
    "tasks",
    "tasks.contract",
    "labels",
)


def table(heading: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    heading = list(heading)
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def commands() -> Iterator[str]:
    (subcommands,) = (
        action for action in parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    for name, command in subcommands.choices.items():
        yield f"## bisweep {name}\n\n{command.description[0].upper()}{command.description[1:]}."
        yield table(("Argument", "Meaning"), map(_argument, command._actions[1:]))


def _argument(action: argparse.Action) -> tuple[str, str]:
    value = "" if action.nargs == 0 else action.metavar or "|".join(action.choices or [action.dest.upper()])
    return f"`{', '.join(action.option_strings)} {value}`".replace("` ", "`"), action.help or ""


def _accepted(spec: Spec) -> str:
    limits = (f"{bound.replace('_', ' ')} {limit:g}" for bound, limit in spec.bounds.items())
    return ", ".join(spec.choices) or ", ".join([spec.kind.__name__, *limits])


def _settings(name: str, kind: type[Settings]) -> Iterator[str]:
    yield f"## {name}\n\n{kind.summary()}"
    yield from _specs(kind)


def _specs(kind: type[Settings]) -> Iterator[str]:
    if specs := kind.specs().values():
        rows = ((f"`{spec.name}`", spec.default, _accepted(spec), spec.doc) for spec in specs)
        yield table(("Setting", "Default", "Accepts", "Meaning"), rows)


def methods() -> Iterator[str]:
    for name, kind in sorted(METHODS.items()):
        yield from _settings(name, kind)


def tasks() -> Iterator[str]:
    for name, kind in sorted(TASKS.items()):
        yield from _settings(name, kind)
        defaults = {"all": kind.shared_defaults, **kind.method_defaults}
        rows = [
            (method, ", ".join(f"`{key}` {value}" for key, value in values.items()))
            for method, values in defaults.items()
            if values
        ]
        yield table(("Method", "Defaults on this task"), rows) if rows else ""


def python() -> Iterator[str]:
    for package in PACKAGES:
        module = import_module(f"bisweep.{package}")
        yield f"## {module.__name__}"
        for name in module.__all__:
            member = getattr(module, name)
            if getattr(member, "__name__", None) == name:  # registries and type aliases have no page
                kind = "class" if isinstance(member, type) else "function"
                inherited = "\n   :inherited-members: Task, Settings" if name == "ModuleTask" else ""
                yield f"```{{eval-rst}}\n.. auto{kind}:: {module.__name__}.{name}{inherited}\n```"
                yield from _keywords(member)


def _keywords(member: Any) -> Iterator[str]:
    """The fields that declare their own meaning."""
    if member is sweep:
        rows = ((f"`{flag.name}`", flag.metadata["about"]) for flag in fields(Options) if flag.metadata)
        yield table(("Keyword", "Meaning"), rows)
    elif isinstance(member, type) and issubclass(member, Settings):
        yield from _specs(member)


def fill(app: Any, page: str, source: list[str]) -> None:
    parts = {part.__name__: part for part in (commands, methods, tasks, python)}
    source[0] = re.sub(r"<!-- (\w+) -->", lambda found: "\n\n".join(parts[found[1]]()), source[0])


def setup(app: Any) -> None:
    app.connect("source-read", fill)
