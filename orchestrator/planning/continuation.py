"""Whether a command may go on with a stored sweep, and which of its runs still stand.

It may add grid points, methods, trials or seeds. An edited method's runs are made again.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from bisweep.errors import UsageError
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.record.fingerprint import Fingerprint, changes
from bisweep.orchestrator.record.manifest import FORMAT, MANIFEST, Manifest, read_manifest
from bisweep.orchestrator.record.outline import Code, Group, Outline
from bisweep.orchestrator.tracking.store import DATABASE
from bisweep.search_spaces import Axis, Choices, Multiple
from bisweep.settings import Settings

DEFAULT_PARENT = Path("sweeps")
_MUST_MATCH = {
    "criterion": "the criterion",
    "search": "--search",
    "prune": "--prune",
    "by": "--by",
    "confirm": "confirming the best trials, as the space auto does,",
    "sampler": "the sampler",
    "pruner": "the pruner",
}


def default_folder(plan: Plan) -> Path:
    """The same command finds the same folder, whatever code has changed and whichever version named it."""
    stem = f"{plan.task.name}-{plan.outline.space}-"
    named = DEFAULT_PARENT / f"{stem}{plan.request[:6]}"
    if named.exists():
        return named
    others = [
        path.parent for path in DEFAULT_PARENT.glob(f"*-??????/{MANIFEST}") if path.parent.name[:-6] == stem
    ]
    found = [(path, stored) for path in others if (stored := _if_same_plan(path, plan))]
    # Format 1 made a new folder for each edit of a plugin.
    found.sort(key=lambda each: (bool(_edited(each[1], plan)), -(each[0] / MANIFEST).stat().st_mtime))
    return found[0][0] if found else named


def continued(folder: Path, asked: Manifest, plan: Plan, keep_results: bool) -> tuple[Manifest, list[str]]:
    """The manifest to go on with, and notes for the user; or a `UsageError` that names the differences."""
    stored = read_manifest(folder)
    was, now = stored.outline, asked.outline
    edited = _edited(was, plan) if was.task == now.task else {}
    remade = {} if keep_results else edited
    found, task_changes = _differences(was, plan, ignoring=set(remade)), _task_changes(stored, asked, plan)
    # Whoever has loaded a model may still have MLFLOW_TRACKING_URI set to the folder's own store.
    was_in, now_in = (
        unquote(each.tracking_uri or f"sqlite:///{folder / DATABASE}") for each in (stored, asked)
    )
    if was_in != now_in:
        found.append(
            _change(
                "the MLflow store", *(each.tracking_uri or "the folder's own" for each in (stored, asked))
            )
        )
    if found or (task_changes and not keep_results):
        listed = "".join(f"\n  - {difference}" for difference in found or task_changes)
        advice = (
            "Repeat its command" if found else "Undo the change, pass --keep-results if it alters no result"
        )
        raise UsageError(f"{folder} holds a different sweep:{listed}\n{advice}, or name another --out.")

    notes = [
        f"{method} has changed ({_some(names)}), so its runs are made again"
        for method, names in remade.items()
    ]
    if stored.version != asked.version:
        notes.append(f"this sweep was made with bisweep {stored.version}, and goes on with {asked.version}")
    if stored.format == 1:
        notes.append("its format keeps no record of the built-in code, which is taken to be unchanged")
    warnings = {key: text for key, text in stored.lasting_warnings.items() if key not in remade}
    kept = {
        method: f"{method} has changed ({_some(names)})" for method, names in edited.items() if keep_results
    }
    for key, change in (kept | ({"task.": "; ".join(task_changes)} if task_changes else {})).items():
        warnings[key] = f"--keep-results reused stored runs, although {change}"

    # Kept runs keep their old fingerprint, so that the next command without the flag sees the change again.
    old = {group.method: group for group in was.groups.values()}
    groups = {
        name: replace(
            group,
            code=old[group.method].code if group.method in kept else group.code,
            edition=old[group.method].edition + (group.method in remade) if group.method in old else 0,
        )
        for name, group in now.groups.items()
    }
    task_code = was.task_code if task_changes else now.task_code
    outline = replace(now, groups=groups, task_code=task_code, round_size=was.round_size)
    manifest = replace(
        stored,
        outline=outline,
        command=asked.command,
        format=FORMAT,
        version=asked.version,
        lasting_warnings=warnings,
    )
    return manifest, notes


def _if_same_plan(folder: Path, plan: Plan) -> Outline | None:
    try:
        was, now = read_manifest(folder).outline, plan.outline
    except UsageError:
        return None
    sizes = [
        (each.seeds, each.controls, each.trials, {name: group.trials for name, group in each.groups.items()})
        for each in (was, now)
    ]
    return was if sizes[0] == sizes[1] and not _differences(was, plan, ignoring=set()) else None


def _edited(was: Outline, plan: Plan) -> dict[str, list[str]]:
    """By method, the names of what has changed in its code."""
    stored = {group.method: group.code for group in was.groups.values()}
    found = {
        group.method: _code_changes(stored[group.method], plan.kinds()[group.method], group.code)
        for group in plan.outline.groups.values()
        if group.method in stored
    }
    return {method: names for method, names in found.items() if names}


def _code_changes(stored: Code, kind: type[Settings], now: Code) -> list[str]:
    assert isinstance(now, Fingerprint)
    return changes(stored, kind, now)


def _task_changes(stored: Manifest, asked: Manifest, plan: Plan) -> list[str]:
    found = []
    if names := _code_changes(stored.outline.task_code, type(plan.task), asked.outline.task_code):
        found.append(f"the code that defines the task has changed ({_some(names)})")
    if stored.data_checksum != asked.data_checksum:
        found.append(_change("the data's checksum", stored.data_checksum, asked.data_checksum))
    return found


def _differences(was: Outline, plan: Plan, ignoring: set[str]) -> list[str]:
    now = plan.outline
    if was.task != now.task:
        return [_change("the task", was.task, now.task)]
    found = [
        _change(words, getattr(was, key), getattr(now, key))
        for key, words in _MUST_MATCH.items()
        if getattr(was, key) != getattr(now, key)
    ]
    # Format 1 kept six digits of a budget.
    rounded = (
        now.budget
        and not isinstance(was.task_code, Fingerprint)
        and f"{now.budget.amount:g} {now.budget.unit}"
    )
    if was.budget != now.budget and not (
        was.budget and rounded == f"{was.budget.amount:g} {was.budget.unit}"
    ):
        found.append(_change("the budget (--steps or --cost)", was.budget, now.budget))
    for name, spec in plan.task.specs().items():
        # A setting that was added since had no effect then, which is what its own default means.
        if (before := was.task_settings.get(name, spec.default)) != now.task_settings[name]:
            found.append(_change(f"task.{name}", before, now.task_settings[name]))
    if 0 < now.seeds < was.seeds:  # 0 keeps test closed for what is new
        found.append(_change("--seeds", was.seeds, now.seeds))
    if was.controls and not now.controls:
        found.append("it has controls, which --no-controls would leave half done")

    # A sample of a wider grid is another sample, not an addition.
    may_widen = was.search == "grid" and now.trials is None
    for name, group in was.groups.items():
        if group.method in ignoring:
            continue
        if name not in now.groups:
            found.append(f"{name} was among the methods, and is now left out")
        else:
            found += _group_differences(name, group, now.groups[name], plan.kinds()[group.method], may_widen)
    return found


def _group_differences(name: str, was: Group, now: Group, kind: type[Settings], may_widen: bool) -> list[str]:
    found = []
    for setting, axis in now.axes.items():
        default: Any = kind.spec(setting).default
        before = was.axes.get(setting, Choices((default,)))
        if before != axis and not (may_widen and _is_widened(before, axis)):
            found.append(_change(f"{name}'s {setting}", before.written(), axis.written()))
    if not found and now.trials < was.trials:
        found.append(_change(f"{name}'s number of trials", was.trials, now.trials))
    return found


def _is_widened(was: Axis, now: Axis) -> bool:
    if isinstance(was, Multiple) and isinstance(now, Multiple):
        return was.of == now.of and set(was.values) <= set(now.values)
    return isinstance(was, Choices) and isinstance(now, Choices) and set(was.values) <= set(now.values)


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _change(what: str, was: Any, now: Any) -> str:
    return f"{what} was {was}, and is now {now}"
