"""The commands and search-space files that run a sweep, or one of its winners, again."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomli_w

from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.report.data import Contest
from bisweep.orchestrator.report.exhibits import Listing
from bisweep.search_spaces.loader import FORMAT


def listings(task: Contest, folder: Path) -> Iterator[Listing]:
    """`folder` is where their files will lie."""
    for number, sweep in enumerate(task.sweeps, start=1):
        if command := sweep.manifest.command:
            about = "The command as it was given. With the same --out it resumes; with a new one it repeats."
            yield Listing(about, command)
        yield from _whole(sweep, folder, "space.toml" if number == 1 else f"space-{number}.toml")
    for each in task.winners:
        if each.chosen:
            path = f"winners/{task.stem(each.name)}.toml"
            about = f"The {'best trial so far' if each.provisional else 'winner'} of {each.title}."
            space = _space(each.sweep.outline, about, {each.method: each.chosen.settings})
            yield Listing(about, _command(each.sweep, folder / path, []), path, space)


def _whole(sweep: Results, folder: Path, path: str) -> Iterator[Listing]:
    plan = sweep.outline
    if plan.search == "tune" or plan.sampler or plan.pruner:  # a user's own program chose the trials
        return
    flags = ["--search", plan.search, "--prune" if plan.prune else "--no-prune"]
    flags += ["--trials", str(plan.trials)] if plan.trials else []
    flags += [f"--by={plan.by}"] if plan.by else []
    space = _space(plan, f"The sweep {sweep.manifest.name}.", _all_axes(plan), confirm=plan.confirm)
    about = "The same sweep with every default written out. It needs no other search-space file."
    yield Listing(about, _command(sweep, folder / path, flags), path, space)


def _all_axes(plan: Outline) -> dict[str, dict[str, Any]]:
    """By method, as the search began: the groups that `--by` cut apart are joined again."""
    methods: dict[str, dict[str, Any]] = {}
    for group in plan.groups.values():
        written = {name: axis.written() for name, axis in group.axes.items()}
        if (axes := methods.setdefault(group.method, written)) is not written and plan.by:
            known, more = axes[plan.by], written[plan.by]
            axes[plan.by] = (
                known + more if isinstance(known, list) else known | {"times": known["times"] + more["times"]}
            )
    return methods


def _command(sweep: Results, space: Path, flags: Sequence[str]) -> str:
    plan = sweep.outline
    words = ["bisweep", "sweep", plan.task, "--space", str(space), *flags]
    words += (
        ["--cost", str(plan.budget.amount).removesuffix(".0")]
        if plan.budget and plan.budget.unit == "passes"
        else []
    )
    words += [] if plan.controls else ["--no-controls"]
    for before, word in pairwise(["", *shlex.split(sweep.manifest.command or "")]):
        if before == "--plugin" or word.startswith("--plugin="):
            words += ["--plugin", word.removeprefix("--plugin=")]
    return shlex.join(words)


def _space(
    plan: Outline, description: str, methods: Mapping[str, Mapping[str, Any]], confirm: bool = False
) -> str:
    document = {"format": FORMAT, "description": description, "methods": list(methods), "seeds": plan.seeds}
    document |= {"steps": round(plan.budget.amount)} if plan.budget and plan.budget.unit == "steps" else {}
    document |= {"auto": True} if confirm else {}
    document |= {"task": plan.task_settings} if plan.task_settings else {}
    return tomli_w.dumps(document | {"method": methods})
