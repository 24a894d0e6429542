"""The commands and search-space files that run a sweep, or one of its winners, again."""

import shlex
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping
from os.path import relpath
from pathlib import Path
from typing import Any

import tomli_w

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.model.options import names_in
from bisweep.orchestrator.model.spec import SweepSpec
from bisweep.orchestrator.report.items import Listing
from bisweep.orchestrator.report.stems import file_stem
from bisweep.orchestrator.store.folder import DEFAULT_PARENT
from bisweep.search_spaces.loader import FORMAT

#: Picks out of a stored command the flags that may name a path.
_PATHS = ArgumentParser(add_help=False, allow_abbrev=False)
_PATHS.add_argument("--plugin", action="append", default=[])
for flag in ("--space", "--out", "--storage", "--tracking-uri"):
    _PATHS.add_argument(flag)


def listings(task: TaskComparison, folder: Path, home: Path) -> Iterator[Listing]:
    """Yield commands to be run in `home`. Their files will lie in `folder`, which is that or within it."""
    for number, sweep in enumerate(task.sweeps, start=1):
        if given := _as_given(sweep, home):
            about = "The command that was given, without the places for its results."
            yield Listing(about, shlex.join(given))
        spec = sweep.spec
        if spec.search != "tune" and not spec.sampler and not spec.pruner:  # else a user's program chose
            path = "space.toml" if number == 1 else f"space-{number}.toml"
            space = _space(spec, f"The sweep {spec.name}.", _all_axes(spec), auto=spec.auto)
            command = _command(sweep, folder / path, home, whole=True)
            yield Listing("The whole search, with every default written out.", command, path, space)
    for winner in task.winners:
        if winner.chosen:
            path = f"winners/{file_stem(task, winner.name)}.toml"
            about = f"The {'best trial so far' if winner.provisional else 'winner'} of {winner.title}."
            space = _space(winner.sweep.spec, about, {winner.method: winner.chosen.settings})
            yield Listing(about, _command(winner.sweep, folder / path, home), path, space)


def _command(sweep: Results, space: Path, home: Path, whole: bool = False) -> str:
    spec = sweep.spec
    words = ["bisweep", "compare" if whole and len(spec.looks) > 1 else "sweep", spec.task]
    words += ["--space", space.relative_to(home).as_posix()]
    if whole:
        words += ["--search", spec.search, "--prune" if spec.prune else "--no-prune"]
        words += ["--trials", str(spec.trials)] if spec.trials else []
        if len(spec.looks) == 1 and spec.is_repeated:
            words += ["--searches", str(spec.looks[0].searches)]
        words += [f"--by={spec.by}"] if spec.by else []
    words += ["--score", "retrained" if spec.criterion.retrained else "own"]
    words += [] if spec.controls else ["--no-controls"]
    return shlex.join(words + _plugins(sweep, home))


def _as_given(sweep: Results, home: Path) -> list[str]:
    """Return the sweep's command for a new folder; nothing if it read a space's file, which may be gone."""
    paths, words = _PATHS.parse_known_args(shlex.split(sweep.spec.command or ""))
    if not words or (paths.space or "").endswith(".toml"):
        return []
    return [*words, *(["--space", paths.space] if paths.space else []), *_plugins(sweep, home)]


def _plugins(sweep: Results, home: Path) -> list[str]:
    """Return the command's `--plugin` flags, with paths that lead from `home` if that can be worked out."""
    paths, words = _PATHS.parse_known_args(shlex.split(sweep.spec.command or ""))
    out, plugins = Path(paths.out or DEFAULT_PARENT / "any"), [Path(plugin) for plugin in paths.plugin]
    if plugins and not out.is_absolute() and ".." not in out.parts:
        # The folder in which the command was given. A comparison has its sweeps one level down.
        origin = sweep.folder.joinpath(*[".."] * (len(out.parts) + (words[1] != "sweep")))
        plugins = [path if path.is_absolute() else Path(relpath(origin / path, home)) for path in plugins]
    return [word for path in plugins for word in ("--plugin", path.as_posix())]


def _all_axes(spec: SweepSpec) -> dict[str, dict[str, Any]]:
    """Return each method's axes as the search began, with the groups that `--by` cut apart joined again."""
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


def _space(
    spec: SweepSpec, description: str, methods: Mapping[str, Mapping[str, Any]], auto: bool = False
) -> str:
    document = {"format": FORMAT, "description": description, "methods": list(methods), "seeds": spec.seeds}
    document |= spec.budget.as_option() if spec.budget else {}
    document |= {"auto": True} if auto else {}
    document |= {"task": spec.task_settings} if spec.task_settings else {}
    return tomli_w.dumps(document | {"method": methods})
