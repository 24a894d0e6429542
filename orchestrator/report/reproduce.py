"""The commands and search-space files that run a sweep, or one of its winners, again."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomli_w

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.model.options import names_in
from bisweep.orchestrator.model.spec import SweepSpec
from bisweep.orchestrator.report.items import Listing
from bisweep.orchestrator.report.stems import file_stem
from bisweep.search_spaces.loader import FORMAT


def listings(task: TaskComparison, folder: Path) -> Iterator[Listing]:
    """`folder` is where their files will lie."""
    for number, sweep in enumerate(task.sweeps, start=1):
        if command := sweep.spec.command:
            about = "The command as it was given. With the same --out it resumes; with a new one it repeats."
            yield Listing(about, command)
        yield from _whole(sweep, folder, "space.toml" if number == 1 else f"space-{number}.toml")
    for each in task.winners:
        if each.chosen:
            path = f"winners/{file_stem(task, each.name)}.toml"
            about = f"The {'best trial so far' if each.provisional else 'winner'} of {each.title}."
            space = _space(each.sweep.spec, about, {each.method: each.chosen.settings})
            yield Listing(about, _command(each.sweep, folder / path, []), path, space)


def _whole(sweep: Results, folder: Path, path: str) -> Iterator[Listing]:
    spec = sweep.spec
    if spec.search == "tune" or spec.sampler or spec.pruner:  # a user's own program chose the trials
        return
    flags = ["--search", spec.search, "--prune" if spec.prune else "--no-prune"]
    flags += ["--trials", str(spec.trials)] if spec.trials else []
    flags += ["--searches", str(spec.looks[0].searches)] if len(spec.looks) == 1 and spec.is_repeated else []
    flags += [f"--by={spec.by}"] if spec.by else []
    space = _space(spec, f"The sweep {sweep.spec.name}.", _all_axes(spec), auto=spec.auto)
    about = "The same sweep with every default written out. It needs no other search-space file."
    yield Listing(
        about,
        _command(sweep, folder / path, flags, "compare" if len(spec.looks) > 1 else "sweep"),
        path,
        space,
    )


def _all_axes(spec: SweepSpec) -> dict[str, dict[str, Any]]:
    """By method, as the search began: the groups that `--by` cut apart are joined again."""
    methods: dict[str, dict[str, Any]] = {}
    for group in spec.groups.values():
        written = {name: axis.to_json() for name, axis in group.axes.items()}
        axes = methods.setdefault(group.method, written)
        for name in written.keys() & names_in(spec.by or ()):
            known, more = (
                axis if isinstance(axis, list) else axis["times"] for axis in (axes[name], written[name])
            )
            known += [value for value in more if value not in known]
    return methods


def _command(sweep: Results, space: Path, flags: Sequence[str], command: str = "sweep") -> str:
    spec = sweep.spec
    words = ["bisweep", command, spec.task, "--space", str(space), *flags]
    words += ["--score", "retrained" if spec.criterion.retrained else "own"]
    words += [] if spec.controls else ["--no-controls"]
    for before, word in pairwise(["", *shlex.split(sweep.spec.command or "")]):
        if before == "--plugin" or word.startswith("--plugin="):
            words += ["--plugin", word.removeprefix("--plugin=")]
    return shlex.join(words)


def _space(
    spec: SweepSpec, description: str, methods: Mapping[str, Mapping[str, Any]], auto: bool = False
) -> str:
    document = {"format": FORMAT, "description": description, "methods": list(methods), "seeds": spec.seeds}
    document |= spec.budget.as_option() if spec.budget else {}
    document |= {"auto": True} if auto else {}
    document |= {"task": spec.task_settings} if spec.task_settings else {}
    return tomli_w.dumps(document | {"method": methods})
