"""Opens what earlier releases stored. No other module knows an old format.

Format 1 is that of version 0.1.0, and format 2 that of 0.2.0. `tests/release` has folders of both.
"""

import inspect
import json
import sqlite3
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bisweep.orchestrator.model.evidence import START_SCORE, Evidence, Fingerprint
from bisweep.orchestrator.model.run import digest
from bisweep.orchestrator.model.spec import ALPHA, SweepSpec
from bisweep.orchestrator.store.learned import MODEL, VARIABLES, learned_path
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.store.secrets import public_command, public_uri
from bisweep.search_spaces.axes import Axis, Range
from bisweep.settings import Settings
from bisweep.tasks import TASKS, Task

_FIRST_VERSION = "0.1.0"
_WHOLE_SOURCE = "its source"


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `sweep.json`, in today's format."""
    for migrate in (_from_format_1, _from_format_2)[document["format"] - 1 :]:
        document = migrate(document)
    return document


def _from_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """It has no titles and no display. A user's task gets that of a built-in with its criterion."""
    plan = document["plan"]
    alike = (kind for kind in TASKS.values() if kind.criterion == plan["criterion"])
    task = TASKS.get(plan["task"]) or next(alike, Task)
    groups = {}
    for name, group in plan["groups"].items():
        built_in = group["code"] is None and task.methods().get(group["method"])
        groups[name] = {"title": built_in.title if built_in else ""} | group
    plan = plan | {"groups": groups, "display": task.display.to_json(), "round_size": 10}
    return document | {"version": _FIRST_VERSION, "plan": plan}


def _from_format_2(document: dict[str, Any]) -> dict[str, Any]:
    """It has one search, scored on the method's own θ. Its URI and its command may hold a secret."""
    plan = dict(document["plan"])
    plan["criterion"] = {"own": plan["criterion"], "maximise": plan.pop("maximise")}
    plan |= {"auto": plan.pop("confirm", False), "looks": [(1, ALPHA)], "protocol": 1}
    plan["task_code"] = _fingerprint(plan["task_code"])
    plan["groups"] = {
        name: group | {"code": _fingerprint(group["code"])} for name, group in plan["groups"].items()
    }
    for part in ("sampler", "pruner"):
        plan[part] = plan.get(part) and {"class": plan[part]}
    uri, command = document["tracking_uri"], document["command"]
    public = {"tracking_uri": uri and public_uri(uri), "command": command and public_command(command)}
    return document | public | {"plan": plan}


def _fingerprint(code: dict[str, Any] | str | None) -> dict[str, Any]:
    """Format 1 has a checksum for a user's class, and nothing for a built-in."""
    if isinstance(code, dict):
        return code
    return {"own": {_WHOLE_SOURCE: code} if code else {}, "version": _FIRST_VERSION}


def format_2_axes(axes: Mapping[str, Axis]) -> dict[str, Axis]:
    """The axes of `auto` as format 2 had them: whole numbers never widen, and `barrier` is fixed."""
    return {
        name: replace(axis, widen=False) if isinstance(axis, Range) and isinstance(axis.low, int) else axis
        for name, axis in axes.items()
        if name != "barrier"
    }


def make_comparable(
    stored: SweepSpec, asked: SweepSpec, task: type[Task], kinds: Mapping[str, type[Settings]]
) -> None:
    """Change what format 1 recorded in another way to what is asked for now, wherever the two agree."""
    if stored.version != _FIRST_VERSION and stored.task_code.version != _FIRST_VERSION:
        return
    stored.task_code = _comparable(stored.task_code, task, asked.task_code)
    for name in stored.groups.keys() & asked.groups.keys():
        group = asked.groups[name]
        stored.groups[name].code = _comparable(stored.groups[name].code, kinds[group.method], group.code)
    if stored.budget and asked.budget:
        rounded = replace(asked.budget, amount=float(f"{asked.budget.amount:g}"))  # it kept six digits
        stored.budget = asked.budget if rounded == stored.budget else stored.budget


def _comparable(stored: Fingerprint, cls: type, now: Fingerprint) -> Fingerprint:
    if _WHOLE_SOURCE not in stored.own:
        return stored
    is_same = stored.own[_WHOLE_SOURCE] == _format_1_checksum(cls)
    return replace(stored, own=now.own if is_same else now.own | stored.own)


def _format_1_checksum(cls: type) -> str:
    """Of a plugin's whole file, or else of the source of the class's functions."""
    if cls.__module__.startswith("bisweep_plugin_"):
        return digest(Path(inspect.getfile(sys.modules[cls.__module__])).read_bytes().hex())
    bases = [base for base in cls.__mro__ if not base.__module__.startswith("bisweep.")]
    sources = []
    for member in (member for base in bases for member in vars(base).values() if inspect.isfunction(member)):
        with suppress(OSError):  # those that @dataclass generates have no source
            sources.append(inspect.getsource(member))
    return digest(sources)


def first_evidence(spec: SweepSpec, ledger: Ledger) -> Evidence:
    """The criterion at the start of seed 0, which is all that format 2 has of what its task computes."""
    starts = [run.start for run in ledger.runs() if (run.role, run.seed) == ("search", 0) and run.start]
    return {START_SCORE.format(spec.criterion.own): starts[:1]} if starts else {}


def upgrade_ledger(ledger: Ledger, spec: SweepSpec) -> None:
    """Bring the ledger of a folder in format 1 or 2 up to date, as a sweep goes on in it."""
    # Format 1 kept a model in the ledger until MLflow had it.
    with closing(sqlite3.connect(ledger.path)) as database:
        has_models = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'models'").fetchone()
        waiting = {key for (key,) in database.execute("SELECT key FROM models")} if has_models else set()
    _note_logged_models(ledger)
    for run in ledger.runs():
        run.outputs = [
            kind for kind in (VARIABLES, MODEL) if learned_path(ledger.folder, run.key, kind).exists()
        ]
        run.outputs += [MODEL] if run.key in waiting else []
        spec.criterion.check_test(run)
    if spec.sampler or spec.pruner:
        _read_optuna_attrs(ledger)
    ledger.save([run for run in ledger.runs() if run.outputs or run.test or run.optuna_attrs])


def _note_logged_models(ledger: Ledger) -> None:
    """In format 1, only the result says which saved model belongs to which run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        winners = json.loads((ledger.folder / "result.json").read_text(encoding="utf-8"))["winners"]
        for run in ledger.runs():
            if run.role == "final" and run.winner and not ledger.logged_model(run.key):
                models = {seed["seed"]: seed["model"] for seed in winners[run.group]["seeds"]}
                if models.get(run.seed):
                    ledger.note_logged_model(run.key, models[run.seed])


def _read_optuna_attrs(ledger: Ledger) -> None:
    """Format 2 kept the state of a user's sampler and pruner in the journal alone."""
    from optuna.storages import JournalStorage
    from optuna.storages.journal import JournalFileBackend

    runs = {run.key: run for run in ledger.runs()}
    with suppress(ValueError, KeyError, AssertionError):  # a kill has spoilt the journal
        storage = JournalStorage(JournalFileBackend(str(ledger.folder / "optuna.log")))
        for study in storage.get_all_studies():
            for trial in storage.get_all_trials(storage.get_study_id_from_name(study.study_name)):
                if run := runs.get(trial.user_attrs.get("bisweep.key", "")):
                    run.optuna_attrs = {"trial": trial.system_attrs, "study": study.system_attrs}
