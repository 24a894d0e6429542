"""`compare`: for each task a sweep that tunes every method alike, then the verdict and the report."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bisweep.errors import UnknownName, UsageError
from bisweep.orchestrator.commands.sweep import Sweep, quiet_libraries
from bisweep.orchestrator.model.options import Options, names_in, options_as_keywords
from bisweep.orchestrator.model.run import digest
from bisweep.orchestrator.model.spec import FORMAT
from bisweep.orchestrator.planning.overrides import task_variants
from bisweep.orchestrator.planning.plan import Plan, make_plan
from bisweep.orchestrator.planning.plugins import load_plugins
from bisweep.orchestrator.planning.resume import stored_spec
from bisweep.orchestrator.store.folder import (
    COMPARISON,
    DEFAULT_PARENT,
    RESULT,
    check_ours,
    locked,
    sweep_folders,
    write_json,
)
from bisweep.search_spaces.shortlist import with_shortlist
from bisweep.tasks import TASKS


@options_as_keywords(Options)
def compare(tasks: str | Sequence[str], options: Options) -> dict[str, Any]:
    """Tune every method alike on each task, rank the methods, and write the report; or resume doing so.

    The result is what `bisweep compare --json` prints. The keywords are those of `sweep`.

    Args:
        tasks: Names in `TASKS`, as a list or with commas between them.
    """
    with quiet_libraries():
        out, plans = plan_comparison(tasks, options)
        check_ours(out, COMPARISON)
        sweeps = {key: Sweep.checked(plan, leave_out=True) for key, plan in plans.items()}
        with next(iter(sweeps.values())).executor.reserved(), locked(out):
            write_json(out / COMPARISON, _marker(plans))
            summaries = {key: sweep.run() for key, sweep in sweeps.items()}
            # matplotlib is slow to import, and is not needed until now.
            from bisweep.orchestrator.report.writer import write_report

            verdict, files = write_report([out], tracking_uri=options.tracking_uri)
            result = {"tasks": summaries, "ranking": verdict.ranking, "verdict": verdict.text}
            result |= {"out": str(out), "report": str(files[0])}
            write_json(out / RESULT, {"format": FORMAT, **result})
            return result


def plan_comparison(tasks: str | Sequence[str], options: Options) -> tuple[Path, dict[str, Plan]]:
    """The comparison's folder, and a plan for each task with a folder of its own in that."""
    load_plugins(options.plugins)
    asked = _options_by_task(names_in(tasks), options)

    def plans_in(out: Path | None) -> dict[str, Plan]:
        plans = {}
        for key, (task, own, lacking) in asked.items():
            if out:
                own = replace(own, out=out / _folder_name(key), name=f"{options.name or out.name} {key}")
            stored = stored_spec(out / _folder_name(key)) if out else None
            plans[key] = make_plan(task, own, comparing=True, stored=stored).without(lacking)
        return plans

    out = Path(options.out or _default_folder(plans_in(None), options)).expanduser().resolve()
    return out, plans_in(out)


def _options_by_task(names: list[str], options: Options) -> dict[str, tuple[str, Options, dict[str, str]]]:
    """For each task and each of its listed settings: its name, its options, and the methods it lacks."""
    if not names:
        raise UsageError("name at least one task")
    kinds = {name: TASKS[name] for name in names}
    for name in kinds:
        if names.count(name) > 1:
            raise UsageError(f"the task {name} is named twice")
        if Path(name).name != name or name.lower() in ("..", "report", COMPARISON, RESULT):
            raise UsageError(f"the task {name!r} needs another name, since a folder is named after it")
    given = None if options.methods is None else names_in(options.methods)
    wanted = {method for kind in kinds.values() for method in with_shortlist(given or (), kind)}
    known = {method for kind in kinds.values() for method in kind.methods()}
    for method in sorted(wanted - known):
        elsewhere = any(method in kind.methods() for kind in TASKS.values())
        if not elsewhere or not wanted & known:
            raise UnknownName("method", method, known)

    found = {}
    for name, kind in kinds.items():
        asked = given and with_shortlist(given, kind)
        lacking = {
            method: f"it is not a method of {name}" for method in asked or () if method not in kind.methods()
        }
        methods = asked and [method for method in asked if method not in lacking]
        if asked and not methods:
            raise UsageError(f"none of the methods {', '.join(asked)} runs on {name}")
        foreign = {
            f"task.{key}" for other in kinds.values() for key in other.specs().keys() - kind.specs().keys()
        }
        settings = {
            key: value
            for key, value in options.settings.items()
            if key not in foreign and key.rpartition(".")[0] not in lacking
        }
        for key, variant in task_variants(kind, settings).items():
            found[key] = name, replace(options, methods=methods, settings=variant), lacking
    return found


def _folder_name(key: str) -> str:
    """A task's key, with any slash in the values of its settings escaped."""
    name, bracket, label = key.partition("[")
    return name + bracket + quote(label, safe="=,]+ ")


def _marker(plans: Mapping[str, Plan]) -> dict[str, Any]:
    """The contents of the file that marks a comparison's folder, by which the same command finds it again."""
    return {
        "format": FORMAT,
        "tasks": [_folder_name(key) for key in plans],
        "request": digest([plan.request_of_any_methods for plan in plans.values()]),
        "methods": sorted({space.method for plan in plans.values() for space in plan.spaces.values()}),
        "seeds": max(plan.spec.seeds for plan in plans.values()),
    }


def _default_folder(plans: Mapping[str, Plan], options: Options) -> Path:
    """The folder of the same comparison with fewer methods or seeds, whose runs can be kept."""
    asked, found = _marker(plans), dict[Path, int]()
    for marker in sorted(DEFAULT_PARENT.glob(f"compare-*/{COMPARISON}")):
        with suppress(ValueError, KeyError, TypeError):
            stored = json.loads(marker.read_text(encoding="utf-8"))
            is_part = (
                set(stored["methods"]) <= set(asked["methods"]) and not 0 < asked["seeds"] < stored["seeds"]
            )
            if (
                stored["request"] == asked["request"]
                and is_part
                and _has_the_protocol(marker.parent, plans, options)
            ):
                found[marker.parent] = len(stored["methods"])
    stem = f"compare-{'-'.join(dict.fromkeys(plan.task.name for plan in plans.values()))[:80]}"
    names = (DEFAULT_PARENT / f"{stem}-{digest([asked['request'], number])[:6]}" for number in count())
    return max(
        found, key=found.__getitem__, default=next(name for name in names if not (name / COMPARISON).exists())
    )


def _has_the_protocol(folder: Path, plans: Mapping[str, Plan], options: Options) -> bool:
    """Whether a comparison uses the score asked for. One from 0.2 does, unless an option names another."""
    for path, plan in zip(sweep_folders(folder).values(), plans.values(), strict=True):
        if (stored := stored_spec(path)) and stored.protocol == 1:
            return options.score != "retrained" and (options.searches or 1) == 1
        if stored and stored.criterion.retrained != plan.spec.criterion.retrained:
            return False
    return True
