"""Runs a dispatcher's jobs as the trials of one Tune experiment."""

import pickle
import time
from typing import Any

from pyarrow import fs
from ray import cloudpickle, tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from bisweep.errors import SweepStopped
from bisweep.orchestrator.execution.queue import Dispatcher, Ticket
from bisweep.orchestrator.execution.worker import Assignment, PackTrainable, Report
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.plugins import file_plugins

#: Tune drops an actor that no waiting trial wants, and a new one takes seconds to import torch. So a worker
#: idles at a rung rather than ending, but not so long that an autoscaler cannot release its node.
IDLE_SECONDS = 60.0
FAILED_STARTS_ALLOWED = 8


class Board:
    """Which trial holds which job. Tune's searcher, callback and stopper are three views of it."""

    def __init__(self, dispatcher: Dispatcher, most_at_once: int | None) -> None:
        self.dispatcher = dispatcher
        self.error: Exception | None = None
        self._most_at_once = most_at_once
        self._tickets: dict[str, Ticket] = {}
        self._waiting: set[str] = set()
        self._idle_since: dict[str, float] = {}
        self._failed_starts = 0

    def offer(self, trial: str) -> dict[str, Any] | None:
        if len(self._tickets) == self._most_at_once or not (ticket := self.dispatcher.take()):
            return None
        self._tickets[trial] = ticket
        self._waiting.add(trial)
        return {"job": pickle.dumps(ticket.job), "gpu_share": ticket.job.gpu_share}

    def hear(self, trial: str, report: Report) -> None:
        self._waiting.discard(trial)
        self._failed_starts = 0
        self.dispatcher.record(self._tickets[trial], report.updates)
        if report.fatal:
            raise SweepStopped(report.fatal)
        if report.job_done:
            self._idle_since[trial] = time.monotonic()
            self.dispatcher.complete(self._tickets.pop(trial))

    def mourn(self, trial: str, cause: str) -> None:
        if trial not in self._tickets:
            return
        began = trial not in self._waiting
        self._waiting.discard(trial)
        self._failed_starts += not began
        if self._failed_starts > FAILED_STARTS_ALLOWED:
            raise SweepStopped(
                "workers fail to start. Every node needs this version of bisweep, and must reach --storage "
                f"(object storage, where nodes share no disk). The last error:\n{cause}"
            )
        self.dispatcher.retry(self._tickets.pop(trial), cause if began else None)

    def releases(self, trial: str) -> bool:
        if trial not in self._idle_since:
            return False
        return bool(self._waiting) or time.monotonic() - self._idle_since[trial] > IDLE_SECONDS


class _Offers(Searcher):
    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board = board

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        return self._board.offer(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_News` hears of this, with the cause."""

    def get_state(self) -> dict[str, Any]:
        return {}


class _News(tune.Callback):
    """Keeps an error for the caller, since Tune would blame it on the trial and carry on."""

    def __init__(self, board: Board) -> None:
        self._board = board

    def on_trial_result(self, iteration: int, trials: Any, trial: Trial, result: dict, **info: Any) -> None:
        # Popped, or Tune would keep each trial's last report for good.
        if report := pickle.loads(result.pop("report")):
            self._guarded(self._board.hear, trial.trial_id, report)

    def on_trial_error(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self._guarded(self._board.mourn, trial.trial_id, str(trial.get_error()))

    def _guarded(self, action: Any, *arguments: Any) -> None:
        try:
            if not self._board.error:
                action(*arguments)
        except Exception as error:
            self._board.error = error


class _Release(tune.Stopper):
    def __init__(self, board: Board) -> None:
        self._board = board

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._board.releases(trial_id)

    def stop_all(self) -> bool:
        return self._board.dispatcher.finished or self._board.error is not None

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its stopper into snapshots, which are never read


def schedule(
    dispatcher: Dispatcher, assignment: Assignment, options: Options, filesystem: fs.FileSystem, root: str
) -> None:
    for module in file_plugins():
        cloudpickle.register_pickle_by_value(module)
    assignment.checkpoints.prepare()
    threads = options.threads
    trainable = tune.with_resources(
        tune.with_parameters(PackTrainable, assignment=assignment),
        lambda config: tune.PlacementGroupFactory([{"CPU": threads, "GPU": config["gpu_share"]}]),
    )
    board = Board(dispatcher, options.workers)
    try:
        tune.run(
            trainable,
            name="tune",
            storage_path=root,
            storage_filesystem=filesystem,
            search_alg=_Offers(board),
            num_samples=-1,
            callbacks=[_News(board)],
            stop=_Release(board),
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )
    finally:
        if board.error:  # more telling than whatever it made Tune raise
            raise board.error
