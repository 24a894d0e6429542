"""Whether a command may go on with a stored sweep, and which of its runs still stand.

It may add grid points, methods, trials, searches or seeds. An edited method's runs are made again.
"""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from bisweep.errors import UsageError
from bisweep.orchestrator.codehash.probe import repeats_probe
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.model.spec import FORMAT, Group, SweepSpec
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.store import upgrade
from bisweep.orchestrator.store.databases import TRACKING_DATABASE, damage
from bisweep.orchestrator.store.folder import DEFAULT_PARENT, SPEC, read_spec
from bisweep.orchestrator.store.learned import MODEL, VARIABLES, has_variables, own_model
from bisweep.orchestrator.store.ledger import FILE, Ledger
from bisweep.search_spaces.axes import Axis, Choices, Multiple
from bisweep.settings import Settings

_MUST_MATCH = {
    "search": "--search",
    "prune": "--prune",
    "by": "--by",
    "auto": "searching as the space auto does",
}


def stored_spec(folder: Path) -> SweepSpec | None:
    return read_spec(folder) if (folder / SPEC).exists() else None


def default_folder(plan: Plan) -> Path:
    """The folder that the same command finds again, whatever code or version has changed."""
    stem = f"{plan.task.name}-{plan.spec.space}-"
    named = DEFAULT_PARENT / f"{stem}{plan.request[:6]}"
    if named.exists():
        return named
    found = []
    for path in DEFAULT_PARENT.glob(f"*-??????/{SPEC}"):
        with suppress(UsageError):
            if path.parent.name[:-6] == stem and _is_same_plan(
                stored := _comparable(path.parent, plan), plan
            ):
                # Format 1 made a new folder for each edit of a plugin.
                found.append((bool(_edited(stored, plan)), -path.stat().st_mtime, path.parent))
    return min(found)[-1] if found else named


def merge_with_stored(folder: Path, plan: Plan) -> tuple[SweepSpec, list[str]]:
    """The description to go on with, and notes for the user; or a `UsageError` that names the differences."""
    was, now, keep_results = _comparable(folder, plan), plan.spec, plan.options.keep_results
    edited = _edited(was, plan) if was.task == now.task else {}
    remade = {} if keep_results else edited
    found = _differences(was, plan, ignoring=set(remade)) + _store_change(folder, was, now)
    task_changes = was.task_changes(now)
    if found or (task_changes and not keep_results):
        listed = "".join(f"\n  - {difference}" for difference in found or task_changes)
        advice = (
            "Repeat its command" if found else "Undo the change, pass --keep-results if it alters no result"
        )
        raise UsageError(f"{folder} holds a different sweep:{listed}\n{advice}, or name another --out.")

    notes = [f"{method} has changed ({what}), so its runs are made again" for method, what in remade.items()]
    if was.version != now.version:
        notes.append(f"this sweep was made with bisweep {was.version}, and goes on with {now.version}")
    if was.format == 1:
        notes.append("its format keeps no record of the built-in code, which is taken to be unchanged")
    kept = {method: f"{method} has changed ({what})" for method, what in edited.items() if keep_results}
    if task_changes:
        kept["task."] = "; ".join(task_changes)
    warnings = {key: text for key, text in was.lasting_warnings.items() if key not in remade}
    warnings |= {key: f"--keep-results reused stored runs, although {change}" for key, change in kept.items()}

    replaying = was.replaying if plan.options.compile == "auto" else now.replaying
    if replaying != was.replaying:
        warnings["compile."] = "--compile changed on the way, so the runs' seconds cannot be compared"

    # Kept runs keep their old record, so that the next command without the flag sees the change again.
    task_record = was if task_changes else now
    merged = replace(
        now,
        groups={name: _merged_group(name, group, was, kept, remade) for name, group in now.groups.items()},
        task_code=task_record.task_code,
        evidence=was.evidence if task_changes else now.evidence | was.evidence,
        test_evidence=was.test_evidence,
        lasting_warnings=warnings,
        replaying=replaying,
        **{
            name: getattr(was, name)
            for name in ("name", "id", "data_checksum", "retraining", "round_size", "format", "tracking_uri")
        },
    )
    return merged, notes


def reopen_runs(ledger: Ledger, plan: Plan) -> list[str]:
    """Supersede an edited method's runs, and have failed ones tried again, before a sweep goes on.

    Returns a warning for each finished run that must be made again because its files are lost.
    """
    spec, kinds = plan.spec, plan.kinds()
    editions = {group.method: group.edition for group in spec.groups.values()}
    changed, warnings = [], []
    for run in ledger.runs():
        before = run.to_json()
        is_of_a_method = run.role != "control" or run.frozen_v
        if is_of_a_method and run.edition < editions.get(run.method, 0):
            run.superseded, run.winner = True, False
        else:
            if run.method in kinds:
                # A setting that was added since had no effect then, which is what its own default means.
                defaults: dict[str, Any] = {
                    name: own.default for name, own in kinds[run.method].specs().items()
                }
                run.settings = {name: run.settings.get(name, default) for name, default in defaults.items()}
            if run.status == "failed" and (run.role, spec.search) != ("search", "tune"):
                run.reopen()
            elif run.status == "finished" and run.winner and (loss := _lost_output(run, ledger)):
                warnings.append(f"the run of {run.group} on seed {run.seed} is made again, since {loss}")
                run.reopen()
        if run.to_json() != before:
            changed.append(run)
    ledger.save(changed)
    _supersede_controls(ledger, plan)
    return warnings


def _supersede_controls(ledger: Ledger, plan: Plan) -> None:
    """Count only those runs of the task's own controls that have today's settings."""
    now = {name: control.values() for name, control in plan.task.controls().items()}
    runs = [run for run in ledger.every_run() if run.role == "control" and run.group in now]
    ledger.flag("superseded", [run for run in runs if run.settings != now[run.group]], runs)


def _lost_output(run: Run, ledger: Ledger) -> str | None:
    if VARIABLES in run.outputs and not has_variables(ledger.folder, run.key):
        return f"learned/{run.key}.{VARIABLES} is damaged or missing"
    if MODEL in run.outputs and not (
        ledger.logged_model(run.key) is not None or own_model(ledger.folder, run.key)
    ):
        return "its model has not reached MLflow, and only a pickle that this account wrote is loaded"
    return None


def _comparable(folder: Path, plan: Plan) -> SweepSpec:
    stored = read_spec(folder)
    upgrade.make_comparable(stored, plan.spec, type(plan.task), plan.kinds())
    if stored.format < FORMAT and not damage(folder / FILE, "runs"):
        with closing(Ledger(folder, writing=False)) as ledger:
            stored.evidence = upgrade.first_evidence(stored, ledger)
    return stored


def _merged_group(
    name: str, group: Group, was: SweepSpec, kept: Mapping[str, str], remade: Mapping[str, str]
) -> Group:
    old = was.groups.get(name) or next(
        (old for old in was.groups.values() if old.method == group.method), None
    )
    if old is None:
        return replace(group)
    if group.method in remade:
        return replace(group, edition=old.edition + 1)
    code = old.code if group.method in kept else group.code
    return replace(group, code=code, edition=old.edition, searches=old.searches, probe=old.probe)


def _is_same_plan(was: SweepSpec, plan: Plan) -> bool:
    sizes = [
        (spec.seeds, spec.controls, spec.trials, {name: group.trials for name, group in spec.groups.items()})
        for spec in (was, plan.spec)
    ]
    return sizes[0] == sizes[1] and not _differences(was, plan, ignoring=set())


def _edited(was: SweepSpec, plan: Plan) -> dict[str, str]:
    """What has changed in each method that has."""
    stored = {group.method: group for group in was.groups.values()}
    found = {}
    for method, code in {group.method: group.code for group in plan.spec.groups.values()}.items():
        if not (old := stored.get(method)):
            continue
        if names := old.code.changes(code):
            found[method] = names
        elif old.probe and not repeats_probe(plan.kinds()[method], old.probe):
            found[method] = "its steps on a small fixed problem, although its code is the same"
    return found


def _store_change(folder: Path, was: SweepSpec, now: SweepSpec) -> list[str]:
    # Whoever has loaded a model may still have MLFLOW_TRACKING_URI set to the folder's own store.
    uris = [unquote(spec.tracking_uri or f"sqlite:///{folder / TRACKING_DATABASE}") for spec in (was, now)]
    names = (spec.tracking_uri or "the folder's own" for spec in (was, now))
    return [] if uris[0] == uris[1] else [_change("the MLflow store", *names)]


def _differences(was: SweepSpec, plan: Plan, ignoring: set[str]) -> list[str]:
    now = plan.spec
    if was.task != now.task:
        return [_change("the task", was.task, now.task)]
    pairs = {words: (getattr(was, key), getattr(now, key)) for key, words in _MUST_MATCH.items()}
    pairs["the criterion"] = was.criterion.name, now.criterion.name
    pairs["the criterion's direction"] = was.criterion.direction, now.criterion.direction
    pairs["the budget (--steps, --cost or --seconds)"] = was.budget, now.budget
    for part in ("sampler", "pruner"):
        old, new = (getattr(spec, part) or {"class": None} for spec in (was, now))
        # Another Optuna may hold other attributes.
        shared = ["class"] if old["class"] != new["class"] else sorted(old.keys() & new.keys())
        pairs |= {f"the {part}'s {name}": (old[name], new[name]) for name in shared}
    for name, setting in plan.task.specs().items():
        # A setting that was added since had no effect then, which is what its own default means.
        pairs[f"task.{name}"] = was.task_settings.get(name, setting.default), now.task_settings[name]
    found = [_change(words, old, new) for words, (old, new) in pairs.items() if old != new]

    if 0 < now.seeds < was.seeds:  # 0 keeps test closed for what is new
        found.append(_change("--seeds", was.seeds, now.seeds))
    if plan.budget.is_timed and plan.options.compile != "auto" and was.replaying != now.replaying:
        found.append(f"it did not run as under --compile {plan.options.compile}, and its budget is time")
    if was.controls and not now.controls:
        found.append("it has controls, which --no-controls would leave half done")
    if was.auto and was.protocol == 1 and now.is_repeated:
        found.append(
            "it is from bisweep 0.2, whose ranges differed by a method's name, so it stays at one search"
        )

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
            found.append(_change(f"{name}'s {setting}", before.to_json(), axis.to_json()))
    if not found and now.trials < was.trials:
        found.append(_change(f"{name}'s number of trials", was.trials, now.trials))
    return found


def _is_widened(was: Axis, now: Axis) -> bool:
    if isinstance(was, Multiple) and isinstance(now, Multiple):
        return was.of == now.of and set(was.values) <= set(now.values)
    return isinstance(was, Choices) and isinstance(now, Choices) and set(was.values) <= set(now.values)


def _change(what: str, was: Any, now: Any) -> str:
    return f"{what} was {was}, and is now {now}"
