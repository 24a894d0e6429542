"""The Tune trainable that works through jobs. Its actor is reused, so data is loaded once a worker."""

import gc
import io
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any, cast

import ray
import torch
from ray import tune

from bisweep.environment import set_environment
from bisweep.errors import SweepStopped
from bisweep.orchestrator.record.provenance import device_name, software
from bisweep.orchestrator.record.trial import Update
from bisweep.orchestrator.training.jobs import GpuSpoiled, Job, work
from bisweep.orchestrator.training.loop import Setup
from bisweep.orchestrator.training.machine import repeatable
from bisweep.tasks import DataError

MESSAGE_SECONDS = 1.5
IDLE_POLL_SECONDS = 0.05
#: Of what a user's code prints between two messages, the last so many characters are kept.
MOST_OUTPUT = 100_000


@dataclass
class Message:
    updates: list[Update] = field(default_factory=list)
    #: What the user's code has printed or warned of.
    output: str = ""
    job_done: bool = False
    #: The failure that has left this worker's GPU unusable.
    spoiled: dict[str, Any] | None = None
    #: Why the whole sweep must stop.
    fatal: str | None = None


class PackTrainable(tune.Trainable):
    """Once its job is done it idles, keeping its actor warm until there is a use for it."""

    def setup(self, config: dict[str, Any], setup: Setup) -> None:  # type: ignore[override]
        gc.freeze()  # what the libraries hold lasts as long as the worker
        gc.enable()
        set_environment(setup.environment)
        sys.path += [folder for folder in setup.import_folders if folder not in sys.path]
        self._setup = setup
        self._node_checked = False
        self._output = io.StringIO()  # one for good, since a logger may hold on to it
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._messages = self._work(pickle.loads(new_config["job"]))
        self._shown = {name: new_config[name] for name in ("method", "size", "rung")}
        self._scores: dict[str, float | None] = {}
        return True

    def step(self) -> dict[str, Any]:
        with redirect_stdout(self._output), redirect_stderr(self._output):
            message = next(self._messages, None)
        if message is None:
            time.sleep(IDLE_POLL_SECONDS)
        else:
            message.output = self._output.getvalue()[-MOST_OUTPUT:]
            self._output.seek(self._output.truncate(0))
        # As bytes, which Tune neither flattens nor copies.
        return self._shown | self._best(message) | {"message": pickle.dumps(message)}

    def _best(self, message: Message | None) -> dict[str, float]:
        """The pack's best criterion, for Tune's callbacks."""
        task = self._setup.task
        for update in message.updates if message else ():
            if "metrics" in update.changes:
                self._scores[update.key] = update.changes["metrics"].get(task.criterion)
        finite = [score for score in self._scores.values() if score is not None]
        return {task.criterion: (max if task.maximise else min)(finite)} if finite else {}

    def _work(self, job: Job) -> Iterator[Message]:
        yield Message()  # from here on, a death is the job's doing rather than the node's set-up
        message, sent_at = Message(), time.monotonic()
        try:
            setup = self._on_this_node()
            provenance = {"provenance": self._provenance(setup.device)}
            message.updates += [Update(run.key, provenance) for run in job.runs]
            with repeatable(setup.device):
                for news in work(job, setup):
                    message.updates += news
                    if time.monotonic() - sent_at >= min(MESSAGE_SECONDS, setup.checkpoint_seconds):
                        yield message
                        message, sent_at = Message(), time.monotonic()
            message.job_done = True
        except GpuSpoiled as error:
            yield replace(message, spoiled=error.args[0])
            raise  # Tune never reuses an actor that has raised
        except Exception as error:  # `work` keeps a run's own errors, so this one is the node's
            cause = error if isinstance(error, SweepStopped | DataError) else traceback.format_exc()
            message.fatal = f"on {socket.gethostname()}: {cause}"
        yield message

    def _granted(self) -> dict[str, float]:
        return cast(tune.PlacementGroupFactory, self.trial_resources).required_resources

    def _on_this_node(self) -> Setup:
        setup, granted = self._setup, self._granted()
        torch.set_num_threads(max(1, int(granted.get("CPU", 1))))
        if not self._node_checked and setup.checkpoints:
            setup.checkpoints.check_shared()
            if setup.receive_data:
                setup.receive_data()
            if (found := setup.task.prepare()) != setup.data_checksum:
                raise DataError(f"the data's checksum is {found}, but the sweep's is {setup.data_checksum}")
        self._node_checked = True
        return replace(
            setup, device=torch.device("cuda" if granted.get("GPU") and torch.cuda.is_available() else "cpu")
        )

    def _provenance(self, device: torch.device) -> dict[str, str]:
        return software() | {
            "device": device_name(device),
            "threads": str(torch.get_num_threads()),
            "gpu_share": f"{self._granted().get('GPU', 0):g}",
            "gpu": ",".join(map(str, ray.get_gpu_ids())) or "none",
            "node": ray.get_runtime_context().get_node_id()[:12],
            "data_checksum": self._setup.data_checksum,
        }
