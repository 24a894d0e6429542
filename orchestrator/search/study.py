"""One stored Optuna study for each group of a sweep, with a trial for each of its search runs.

The ledger is written first. Whenever a study disagrees with it, after a kill or because a range has widened,
the study is brought level.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from bisweep.errors import UsageError
from bisweep.orchestrator.planning.budget import RUNGS
from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.trial import Run
from bisweep.search_spaces import Axis, Range
from bisweep.search_spaces.axes import is_varied

JOURNAL = "optuna.log"


def rung_step(rung: int) -> int:
    """A study's steps are per cent of the budget, whether that is in steps or in passes."""
    return round(100 * RUNGS[rung])


@contextmanager
def quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


def checked_sampler(factory: Any) -> str | None:
    """The name of the class that it makes."""
    if factory is None:
        return None
    wanted = "sampler must be a function from a seed to a sampler, like `lambda seed: TPESampler(seed=seed)`"
    try:
        sampler = factory(0)
    except Exception as error:
        raise UsageError(f"{wanted}, but calling it raised {type(error).__name__}: {error}") from error
    if not isinstance(sampler, BaseSampler):
        raise UsageError(f"{wanted}, but it gave {type(sampler).__name__}")
    if isinstance(sampler, optuna.samplers.GridSampler | optuna.samplers.BruteForceSampler):
        raise UsageError(f"{type(sampler).__name__} works only inside Study.optimize; use search='grid'")
    return type(sampler).__name__


def checked_pruner(pruner: Any) -> str | None:
    if pruner is not None and not isinstance(pruner, BasePruner):
        raise UsageError(f"pruner must be an Optuna pruner, like SuccessiveHalvingPruner(), not {pruner!r}")
    return None if pruner is None else type(pruner).__name__


def open_journal(folder: Path) -> BaseStorage:
    """For the holder of the folder's lock. A journal that a kill has spoilt is begun again."""
    path = folder / JOURNAL
    for stale in folder.glob(f"{JOURNAL}.lock*"):
        stale.unlink()
    try:
        if not path.exists() or path.read_bytes()[-1:] in (b"\n", b""):
            return JournalStorage(JournalFileBackend(str(path)))
    except (ValueError, KeyError, AssertionError):
        pass
    path.unlink()
    return JournalStorage(JournalFileBackend(str(path)))


def read_study(
    folder: Path, outline: Outline, group: str, axes: Mapping[str, Axis], runs: Sequence[Run]
) -> optuna.Study:
    """The stored one; where that is absent or behind, as in format 1, one in memory."""
    with quiet_optuna():
        try:
            if (folder / JOURNAL).exists():
                storage = JournalStorage(JournalFileBackend(str(folder / JOURNAL)))
                stored = optuna.load_study(study_name=group, storage=storage)
                if [_key(trial) for trial in stored.get_trials(deepcopy=False)] == [run.key for run in runs]:
                    return stored
        except (ValueError, KeyError, AssertionError):
            pass
        study = GroupStudy(InMemoryStorage(), outline, group)
        study.level(runs, axes)
        return study.optuna


class GroupStudy:
    def __init__(self, storage: BaseStorage, outline: Outline, group: str) -> None:
        self._storage, self._outline, self._group = storage, outline, group
        self._numbers: dict[str, int] = {}
        self.distributions: dict[str, BaseDistribution] = {}
        self.optuna = self._open()

    def ask(self, fixed: Mapping[str, Any]) -> optuna.Trial:
        if fixed:
            self.optuna.enqueue_trial(dict(fixed))
        return self.optuna.ask(self.distributions)

    def adopt(self, trial: optuna.Trial, run: Run) -> None:
        trial.set_user_attr("bisweep.key", run.key)

    def level(self, runs: Sequence[Run], axes: Mapping[str, Axis]) -> None:
        """Make it hold exactly these runs, over these axes."""
        self.distributions = {
            name: _distribution(axes[name]) for name in sorted(axes) if is_varied(axes[name])
        }
        held = self.optuna.get_trials(deepcopy=False)
        if len(held) > len(runs) or not all(map(self._agrees, held, runs)):
            # Optuna can neither remove a trial nor change one that has ended.
            kept = self._storage.get_study_system_attrs(self._id())
            optuna.delete_study(study_name=self._group, storage=self._storage)
            self.optuna = self._open()
            for name, value in kept.items():  # a sampler's own state
                self._storage.set_study_system_attr(self._id(), name, value)
            known = {_key(trial): trial for trial in held}
            self.optuna.add_trials([self._as_trial(run, known.get(run.key)) for run in runs])
        else:
            self.optuna.add_trials([self._as_trial(run, None) for run in runs[len(held) :]])
        self._numbers = {run.key: number for number, run in enumerate(runs)}

    def report(self, runs: Sequence[Run], rung: int) -> None:
        for run in runs:
            if (
                not (trial := self._frozen(run)).state.is_finished()
                and rung_step(rung) not in trial.intermediate_values
            ):
                self._live(run).report(run.rungs[rung], rung_step(rung))

    def should_prune(self, run: Run) -> bool:
        return self._live(run).should_prune()

    def tell(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if run.status != "unfinished" and not self._frozen(run).state.is_finished():
                self.optuna.tell(self._numbers[run.key], *self._outcome(run))

    def _outcome(self, run: Run) -> tuple[float | None, TrialState]:
        if run.status in ("unfinished", "pruned"):
            return None, TrialState.RUNNING if run.status == "unfinished" else TrialState.PRUNED
        # TPE learns nothing from a failed trial, so one that diverged or crashed gets the worst value.
        worst = -math.inf if self._outline.maximise else math.inf
        return run.metrics[
            self._outline.criterion
        ] if run.status == "finished" else worst, TrialState.COMPLETE

    def _agrees(self, trial: FrozenTrial, run: Run) -> bool:
        same_end = trial.state == TrialState.RUNNING or (
            run.status != "unfinished" and trial.state.is_finished()
        )
        return _key(trial) == run.key and trial.distributions == self.distributions and same_end

    def _as_trial(self, run: Run, earlier: FrozenTrial | None) -> FrozenTrial:
        value, state = self._outcome(run)
        trial = create_trial(
            state=state,
            value=run.rungs[-1] if state == TrialState.PRUNED and run.rungs else value,
            params={name: run.proposal.get(name, run.settings.get(name)) for name in self.distributions},
            distributions=self.distributions,
            user_attrs={"bisweep.key": run.key},
            system_attrs=earlier.system_attrs if earlier else {},
            intermediate_values={rung_step(rung): each for rung, each in enumerate(run.rungs)},
        )
        if earlier and earlier.state == state:
            trial.datetime_start, trial.datetime_complete = earlier.datetime_start, earlier.datetime_complete
        return trial

    def _open(self) -> optuna.Study:
        direction = StudyDirection.MAXIMIZE if self._outline.maximise else StudyDirection.MINIMIZE
        return optuna.create_study(
            storage=self._storage, study_name=self._group, direction=direction, load_if_exists=True
        )

    def _id(self) -> int:
        return self._storage.get_study_id_from_name(self._group)

    def _trial_id(self, run: Run) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id(), self._numbers[run.key])

    def _frozen(self, run: Run) -> FrozenTrial:
        return self._storage.get_trial(self._trial_id(run))

    def _live(self, run: Run) -> optuna.Trial:
        return optuna.Trial(self.optuna, self._trial_id(run))


def _key(trial: FrozenTrial) -> str | None:
    return trial.user_attrs.get("bisweep.key")


def _distribution(axis: Axis) -> BaseDistribution:
    if not isinstance(axis, Range):
        return CategoricalDistribution(axis.values)
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)
