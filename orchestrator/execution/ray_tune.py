"""Runs a queue's jobs as the trials of one Tune experiment."""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray import cloudpickle, tune
from ray.tune.callback import CallbackList
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from bisweep.errors import SweepStopped
from bisweep.orchestrator.codehash.fingerprint import users_modules
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.execution.ray_worker import Message, NodeSetup, OutputFile, PackTrainable
from bisweep.orchestrator.execution.shared_data import SharedData
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plugins import plugin_folders
from bisweep.orchestrator.training.failures import from_last_output
from bisweep.orchestrator.training.jobs import Job
from bisweep.orchestrator.training.setup import Setup
from bisweep.tasks import DataError

#: Tune drops an actor that no waiting trial wants, and a new one takes seconds to import torch. So a worker
#: idles at a rung rather than ending, but not so long that an autoscaler cannot release its node.
IDLE_SECONDS = 60.0
#: A freed worker that has not begun a job by then did not suit it, as with too small a share of a GPU.
HANDOVER_SECONDS = 2.0
FAILED_STARTS_ALLOWED = 8


class _Trials:
    """Which trial holds which job. Tune's searcher, callback and stopper are three views of it."""

    def __init__(self, queue: JobQueue, most_at_once: int | None, show_output: Callable[[str], None]) -> None:
        self.queue = queue
        self.error: Exception | None = None
        self._most_at_once = most_at_once
        self._show_output = show_output
        self._jobs: dict[str, Job] = {}
        self._starting: set[str] = set()
        self._outputs: dict[str, OutputFile] = {}
        self._idle_since: dict[str, float] = {}
        #: When each worker was freed that has yet to begin its next job.
        self._freed_at: list[float] = []
        self._failed_starts = 0

    def suggest(self, trial: str) -> dict[str, Any] | None:
        if len(self._jobs) == self._most_at_once or not (job := self.queue.take()):
            return None
        self._jobs[trial] = job
        self._starting.add(trial)
        shown = {
            "method": job.runs[0].method,
            "role": job.runs[0].role,
            "size": len(job.runs),
            "rung": job.until,
        }
        return shown | {"gpu_share": self.queue.gpu_share(job), "job": pickle.dumps(job)}

    def on_result(self, trial: str, message: Message) -> None:
        if trial in self._starting:
            self._starting.remove(trial)
            del self._freed_at[:1]
        if message.output_file:
            self._outputs[trial] = message.output_file
        self._failed_starts = 0
        self._show_output(message.output)
        self.queue.record(self._jobs[trial], message.updates)
        if message.fatal:
            raise SweepStopped(message.fatal)
        if message.spoiled:
            self.queue.isolate_failure(self._jobs.pop(trial), message.spoiled)
        if message.job_done:
            self._idle_since[trial] = time.monotonic()
            self.queue.complete(self._jobs.pop(trial))

    def on_error(self, trial: str, cause: str) -> None:
        if trial not in self._jobs:
            return
        began = trial not in self._starting
        self._starting.discard(trial)
        self._failed_starts += not began
        if self._failed_starts > FAILED_STARTS_ALLOWED:
            raise SweepStopped(
                "workers fail to start. Every node needs this version of bisweep, and must reach --storage "
                f"(object storage, where nodes share no disk). The last error:\n{cause}"
            )
        last_output = self._outputs.pop(trial).read_after_death() if began else ""
        self._show_output(last_output)
        if crash := from_last_output(last_output):
            self.queue.isolate_failure(self._jobs.pop(trial), crash)
        else:
            self.queue.retry(self._jobs.pop(trial), cause if began else None)

    def should_stop(self, trial: str) -> bool:
        if trial not in self._idle_since:
            return False
        now = time.monotonic()
        # Only as many as there are jobs for, since Tune would drop the others.
        self._freed_at = [freed for freed in self._freed_at if now - freed < HANDOVER_SECONDS]
        if self.queue.waiting + len(self._starting) > len(self._freed_at):
            self._freed_at.append(now)
            return True
        return self.queue.finished or now - self._idle_since[trial] > IDLE_SECONDS

    def guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        """Call `action`, and keep its error for the caller. Tune would blame the trial and carry on."""
        try:
            if not self.error:
                action(*arguments)
        except Exception as error:
            self.error = error


class _Searcher(Searcher):
    def __init__(self, trials: _Trials) -> None:
        super().__init__()
        self._trials = trials

    def suggest(self, trial_id: str) -> Any:
        return Searcher.FINISHED if self._trials.queue.finished else self._trials.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Callback` hears of this, with the cause."""

    def get_state(self) -> dict[str, Any]:
        return {}


class _NewestFirst(FIFOScheduler):
    """Gives a free worker to the newest trial.

    An older one may have a process on its way, which Tune would then throw away. While jobs are shorter than
    a process's start, none would ever arrive.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trials = reversed(tune_controller.get_trials())
        return next((trial for trial in trials if trial.status == Trial.PENDING), None)


class _Callback(tune.Callback):
    def __init__(self, trials: _Trials) -> None:
        self._trials = trials

    def on_trial_error(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self._trials.guarded(self._trials.on_error, trial.trial_id, _cause_of_death(trial))


class _UsersCallbacks(CallbackList):
    """Keeps from them the results by which an idle worker only asks whether it is wanted."""

    def on_trial_result(self, **info: Any) -> None:  # type: ignore[override]
        if not info["result"]["idle"]:
            super().on_trial_result(**info)


def _cause_of_death(trial: Trial) -> str:
    """Ray's own words. `get_error` looks for them in the storage, which they reach only later."""
    path = Path(trial.error_file or "")
    return path.read_text(errors="replace") if path.is_file() else "Ray gives no cause"


class _Stopper(tune.Stopper):
    """Passes results on, and frees idle workers.

    It hears of a result before any callback, so a worker is free for the next job at once. Any later,
    and Tune would start a new process for that job, and wait for it at the end.
    """

    def __init__(self, trials: _Trials) -> None:
        self._trials = trials

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        # Popped, or Tune would keep each trial's last message for good.
        if message := pickle.loads(result.pop("message")):
            self._trials.guarded(self._trials.on_result, trial_id, message)
        return self._trials.should_stop(trial_id)

    def stop_all(self) -> bool:
        return self._trials.error is not None

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its stopper into snapshots, which are never read


def send_by_value(*classes: type) -> None:
    """Have Ray send workers the user's code as it is loaded here, since they may lack its files."""
    for module in users_modules(*classes):
        cloudpickle.register_pickle_by_value(module)


def run_jobs(
    queue: JobQueue,
    setup: Setup,
    options: Options,
    environment: dict[str, str | None],
    show_output: Callable[[str], None],
) -> None:
    assert setup.checkpoints
    files = []
    if options.address and options.storage:
        with suppress(DataError):  # the sweep has warned of it
            files = list(setup.task.fetch())
    data = SharedData.sent(setup.checkpoints.filesystem, f"{setup.checkpoints.root}/data", files)
    slots = queue.placement.slots if queue.placement.is_fixed else None
    threads, trials = options.threads, _Trials(queue, options.workers or slots, show_output)
    send_by_value(type(setup.task), *setup.kinds.values())
    trainable = tune.with_resources(
        tune.with_parameters(PackTrainable, setup=setup, node=NodeSetup(environment, plugin_folders(), data)),
        lambda config: tune.PlacementGroupFactory([{"CPU": threads, "GPU": config["gpu_share"]}]),
    )
    try:
        tune.run(
            trainable,
            name="tune",
            storage_path=setup.checkpoints.root,
            storage_filesystem=setup.checkpoints.filesystem,
            search_alg=_Searcher(trials),
            scheduler=_NewestFirst(),
            num_samples=-1,
            callbacks=[_Callback(trials), _UsersCallbacks(list(options.callbacks))],
            stop=_Stopper(trials),
            reuse_actors=True,
            trial_name_creator=lambda trial: (
                f"{trial.config['method']} x{trial.config['size']} {trial.trial_id}"
            ),
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )
    finally:
        if trials.error:  # more telling than whatever it made Tune raise
            raise trials.error
