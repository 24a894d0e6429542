"""Builds Optuna studies from the ledger's runs, and exports them to the sweep's folder.

A study is made afresh for each question, so there is no second record to repair after a kill.
"""

import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage
from optuna.storages.journal import BaseJournalBackend, JournalFileBackend
from optuna.trial import FrozenTrial, TrialState, create_trial

from bisweep.files import replacing
from bisweep.orchestrator.model.budget import RUNGS
from bisweep.orchestrator.model.criterion import Criterion
from bisweep.orchestrator.model.run import Run
from bisweep.search_spaces.axes import Axis, Range, is_varied

JOURNAL = "optuna.log"


def rung_step(rung: int) -> int:
    """A rung's step in a study: per cent of the budget, whatever its unit."""
    return round(100 * RUNGS[rung])


@contextmanager
def quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


class RunStudy:
    """A study with a trial for each of these runs. Those of the `open_rounds` are still running in it."""

    def __init__(
        self,
        name: str,
        criterion: Criterion,
        axes: Mapping[str, Axis],
        runs: Sequence[Run],
        open_rounds: Collection[int] = (),
        storage: BaseStorage | None = None,
    ) -> None:
        self._criterion, self._storage = criterion, storage or InMemoryStorage()
        self._distributions = {
            name: _distribution(axes[name]) for name in sorted(axes) if is_varied(axes[name])
        }
        self._numbers = {run.key: number for number, run in enumerate(runs)}
        self.optuna = optuna.create_study(
            storage=self._storage, study_name=name, direction=criterion.direction
        )
        self._id = self._storage.get_study_id_from_name(name)
        self.optuna.add_trials(self._trial(run, run.round in open_rounds) for run in runs)
        for key, value in (runs[-1].optuna_attrs.get("study", {}) if runs else {}).items():
            self._storage.set_study_system_attr(self._id, key, value)

    def ask(self, fixed: Mapping[str, Any]) -> optuna.Trial:
        if fixed:
            self.optuna.enqueue_trial(dict(fixed))
        return self.optuna.ask(self._distributions)

    def adopt(self, trial: optuna.Trial, run: Run) -> None:
        self._numbers[run.key] = trial.number

    def tell(self, runs: Sequence[Run]) -> None:
        """End these runs' trials, which lets the sampler hear of them."""
        for run in runs:
            self.optuna.tell(self._numbers[run.key], *self._outcome(run))

    def should_prune(self, run: Run) -> bool:
        return self.optuna.pruner.prune(self.optuna, self._frozen(run))

    def save_attrs(self, runs: Sequence[Run]) -> None:
        """Copy into the runs what a sampler or a pruner has stored. The last run takes the study's part."""
        for run in runs:
            run.optuna_attrs = {"trial": dict(self._frozen(run).system_attrs)}
        runs[-1].optuna_attrs["study"] = dict(self._storage.get_study_system_attrs(self._id))

    def _frozen(self, run: Run) -> FrozenTrial:
        number = self._numbers[run.key]
        return self._storage.get_trial(
            self._storage.get_trial_id_from_study_id_trial_number(self._id, number)
        )

    def _outcome(self, run: Run) -> tuple[float | None, TrialState]:
        if run.status == "pruned":
            return None, TrialState.PRUNED
        # TPE learns nothing from a failed trial, so one that diverged or crashed gets the worst value.
        value = self._criterion.of(run) if run.status == "finished" else self._criterion.worst
        return value, TrialState.COMPLETE

    def _trial(self, run: Run, is_open: bool) -> FrozenTrial:
        is_running = is_open or run.status == "unfinished"
        value, state = (None, TrialState.RUNNING) if is_running else self._outcome(run)
        return create_trial(
            state=state,
            value=run.rungs[-1] if state == TrialState.PRUNED and run.rungs else value,
            params={name: run.proposal.get(name, run.settings.get(name)) for name in self._distributions},
            distributions=self._distributions,
            user_attrs={"bisweep.key": run.key, "search": run.search},
            system_attrs=dict(run.optuna_attrs.get("trial", {})),
            intermediate_values={rung_step(rung): value for rung, value in enumerate(run.rungs)},
        )


class _Lines(BaseJournalBackend):
    """A journal in memory. Optuna's own file is synced at each trial, and locked with a symbolic link."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self.entries[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.entries += logs


def export_studies(
    folder: Path, criterion: Criterion, groups: Mapping[str, tuple[Mapping[str, Axis], Sequence[Run]]]
) -> None:
    """Write a study for each group, from its axes and its trials, in the format of Optuna's journal."""
    storage = JournalStorage(journal := _Lines())
    for name, (axes, runs) in groups.items():
        RunStudy(name, criterion, axes, runs, storage=storage)
    with replacing(folder / JOURNAL) as partial:
        partial.write_text("".join(f"{json.dumps(entry)}\n" for entry in journal.entries), encoding="utf-8")


def exported_study(folder: Path, name: str, runs: Sequence[Run]) -> optuna.Study | None:
    """The study in the folder, if it is readable and has exactly these runs."""
    if (folder / JOURNAL).exists():
        with suppress(ValueError, KeyError, AssertionError):
            study = optuna.load_study(
                study_name=name, storage=JournalStorage(JournalFileBackend(str(folder / JOURNAL)))
            )
            keys = [trial.user_attrs.get("bisweep.key") for trial in study.get_trials(deepcopy=False)]
            return study if keys == [run.key for run in runs] else None
    return None


def _distribution(axis: Axis) -> BaseDistribution:
    if not isinstance(axis, Range):
        return CategoricalDistribution(axis.values)
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)
