"""`compare`: one sweep for each task with the space `auto`, then the verdict and the report."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from bisweep.errors import UnknownName, UsageError
from bisweep.orchestrator.driver import Sweep, quiet_libraries
from bisweep.orchestrator.execution.cluster import connected
from bisweep.orchestrator.planning.continuation import DEFAULT_PARENT
from bisweep.orchestrator.planning.options import Options, names_in, taking
from bisweep.orchestrator.planning.plan import Plan, make_plan
from bisweep.orchestrator.planning.plugins import load_plugins
from bisweep.orchestrator.record.manifest import COMPARISON, FORMAT, RESULT, check_ours, locked, write_json
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import digest
from bisweep.tasks import TASKS


@taking(Options)
def compare(tasks: str | Sequence[str], options: Options) -> dict[str, Any]:
    """Tune every method alike on each task, rank the methods, and write the report; or resume doing so.

    The result is what `bisweep compare --json` prints. The keywords are those of `sweep`.

    Args:
        tasks: Names in `TASKS`, as a list or with commas between them.
    """
    with quiet_libraries(), ExitStack() as stack:
        plans = plans_of(tasks, options)
        asked = {
            "format": FORMAT,
            "tasks": list(plans),
            "request": _request(plans),
            "methods": _methods(plans),
            "seeds": max(plan.outline.seeds for plan in plans.values()),
        }
        out = Path(options.out or _default_folder(asked)).expanduser().resolve()
        check_ours(out, COMPARISON)
        name = options.name or out.name
        sweeps = [
            Sweep.checked(plan, replace(options, out=out / task, name=f"{name} {task}"), leave_out=True)
            for task, plan in plans.items()
        ]
        if options.address:
            stack.enter_context(connected(options))
        stack.enter_context(locked(out))
        write_json(out / COMPARISON, asked)
        summaries = {each.plan.task.name: each.run() for each in sweeps}

        from bisweep.orchestrator.report import judge, write  # matplotlib is not needed until now

        verdict = judge([Results(each.out) for each in sweeps])
        result = {"tasks": summaries, "ranking": verdict.ranking, "verdict": verdict.text}
        result |= {"out": str(out), "report": str(write(out)[0])}
        write_json(out / RESULT, {"format": FORMAT, **result})
        return result


def plans_of(tasks: str | Sequence[str], options: Options) -> dict[str, Plan]:
    """A task gets those of the methods and settings that it has."""
    load_plugins(options.plugins)
    names = names_in(tasks)
    if not names:
        raise UsageError("name at least one task")
    kinds = {name: TASKS[name] for name in names}
    for name in kinds:
        if names.count(name) > 1:
            raise UsageError(f"the task {name} is named twice")
        if Path(name).name != name or name.lower() in ("..", "report", COMPARISON, RESULT):
            raise UsageError(f"the task {name!r} needs another name, since a folder is named after it")
    asked = None if options.methods is None else names_in(options.methods)
    known = {method for kind in kinds.values() for method in kind.methods()}
    for method in sorted(set(asked or ()) - known):
        elsewhere = any(method in kind.methods() for kind in TASKS.values())
        if not elsewhere or not set(asked or ()) & known:
            raise UnknownName("method", method, known)

    plans = {}
    for name, kind in kinds.items():
        lacking = {
            method: f"it is not a method of {name}" for method in asked or () if method not in kind.methods()
        }
        methods = asked and [method for method in asked if method not in lacking]
        if asked and not methods:
            raise UsageError(f"none of the methods {', '.join(asked)} runs on {name}")
        others = {
            f"task.{key}" for each in kinds.values() for key in each.specs().keys() - kind.specs().keys()
        }
        settings = {
            key: value
            for key, value in options.settings.items()
            if key not in others and key.rpartition(".")[0] not in lacking
        }
        plan = make_plan(
            name, replace(options, space=options.space or "auto", methods=methods, settings=settings)
        )
        plans[name] = plan.without(lacking)
    return plans


def _request(plans: dict[str, Plan]) -> str:
    return digest([plan.request_of_any_methods for plan in plans.values()])


def _methods(plans: dict[str, Plan]) -> list[str]:
    return sorted({space.method for plan in plans.values() for space in plan.spaces.values()})


def _default_folder(asked: dict[str, Any]) -> Path:
    """That of the same comparison with fewer methods or seeds, if there is one: only the rest must run."""
    found: dict[Path, int] = {}
    for marker in sorted(DEFAULT_PARENT.glob(f"compare-*/{COMPARISON}")):
        with suppress(ValueError, KeyError, TypeError):
            stored = json.loads(marker.read_text(encoding="utf-8"))
            is_part = (
                set(stored["methods"]) <= set(asked["methods"]) and not 0 < asked["seeds"] < stored["seeds"]
            )
            if stored["request"] == asked["request"] and is_part:
                found[marker.parent] = len(stored["methods"])
    stem = f"compare-{'-'.join(asked['tasks'])[:80]}"
    names = (DEFAULT_PARENT / f"{stem}-{digest([asked['request'], number])[:6]}" for number in count())
    return max(
        found, key=found.__getitem__, default=next(name for name in names if not (name / COMPARISON).exists())
    )
