"""The commands and search-space files that run a sweep, or one of its winners, again."""

import json
import shlex
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from bisweep.orchestrator.report.data import Findings
from bisweep.orchestrator.report.exhibits import Listing
from bisweep.orchestrator.report.output import FOLDER
from bisweep.search_spaces.loader import FORMAT

SPACE = "space.toml"


def listings(findings: Findings) -> Iterator[Listing]:
    plan = findings.plan
    if command := findings.results.manifest.command:
        yield Listing(
            "The command as it was given. With the same --out it resumes; with a new one it repeats.", command
        )

    flags = ["--search", plan["search"], "--prune" if plan["prune"] else "--no-prune"]
    flags += ["--trials", str(plan["trials"])] if plan["trials"] else []
    flags += [f"--by={plan['by']}"] if plan["by"] else []
    yield Listing(
        "The same sweep with every default written out. It needs no other search-space file.",
        _command(findings, SPACE, flags),
        SPACE,
        _space(findings, f"The sweep {findings.results.manifest.name}.", _all_axes(plan)),
    )
    for entry in findings.winners:
        if entry.chosen:
            path = f"winners/{findings.stems[entry.name]}.toml"
            about = (
                f"The best trial so far of {entry.name}."
                if entry.provisional
                else f"The winner of {entry.name}."
            )
            space = _space(findings, about, {entry.method: entry.chosen.settings})
            yield Listing(about, _command(findings, path, []), path, space)


def _all_axes(plan: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By method: the groups that `--by` cut apart are joined again."""
    methods: dict[str, dict[str, Any]] = {}
    for group in plan["groups"].values():
        if (axes := methods.get(group["method"])) is None:
            methods[group["method"]] = dict(group["axes"])
            continue
        known, more = axes[plan["by"]], group["axes"][plan["by"]]
        axes[plan["by"]] = (
            known + more if isinstance(known, list) else known | {"times": known["times"] + more["times"]}
        )
    return methods


def _command(findings: Findings, space: str, flags: list[str]) -> str:
    plan = findings.plan
    words = [
        "bisweep",
        "sweep",
        plan["task"],
        "--space",
        str(findings.results.folder / FOLDER / space),
        *flags,
    ]
    amount, _, unit = (plan["budget"] or "").partition(" ")
    words += ["--cost", amount] if unit == "passes" else []
    words += [] if plan["controls"] else ["--no-controls"]
    for before, word in pairwise(["", *shlex.split(findings.results.manifest.command or "")]):
        if before == "--plugin" or word.startswith("--plugin="):
            words += ["--plugin", word.removeprefix("--plugin=")]
    return shlex.join(words)


def _space(findings: Findings, description: str, methods: Mapping[str, Mapping[str, Any]]) -> str:
    plan = findings.plan
    amount, _, unit = (plan["budget"] or "").partition(" ")
    top = {"format": FORMAT, "description": description, "methods": list(methods), "seeds": plan["seeds"]}
    top |= {"steps": round(float(amount))} if unit == "steps" else {}
    tables = {"task": plan["task_settings"]} | {
        f"method.{_key(name)}": axes for name, axes in methods.items()
    }
    lines = _assignments(top)
    for name, table in tables.items():
        lines += ["", f"[{name}]", *_assignments(table)] if table else []
    return "\n".join([*lines, ""])


def _assignments(table: Mapping[str, Any]) -> list[str]:
    return [f"{_key(name)} = {_value(value)}" for name, value in table.items()]


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else _value(name)


def _value(value: Any) -> str:
    """JSON's strings, numbers and lists are TOML's too."""
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_assignments(value))} }}"
    return json.dumps(value, ensure_ascii=False)
