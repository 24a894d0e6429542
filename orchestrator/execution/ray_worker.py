"""The Tune trainable that works through jobs. Its actor is reused, so data is loaded once a worker."""

import faulthandler
import gc
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import ray
import torch
from ray import tune
from ray.exceptions import RayError

from bisweep.environment import set_environment
from bisweep.errors import SweepStopped
from bisweep.orchestrator.execution.shared_data import SharedData
from bisweep.orchestrator.model.criterion import retrained_name
from bisweep.orchestrator.model.run import Update
from bisweep.orchestrator.training.jobs import CudaContextLost, Job, batched, work
from bisweep.orchestrator.training.provenance import provenance
from bisweep.orchestrator.training.setup import Setup
from bisweep.tasks import DataError

IDLE_POLL_SECONDS = 0.05
#: Of what a user's code prints between two messages, the last so many characters are kept.
MOST_OUTPUT = 100_000
FETCH_SECONDS = 20


@dataclass(frozen=True)
class NodeSetup:
    """What a worker needs before it can use the sweep's `Setup`."""

    #: Variables to set or remove.
    environment: Mapping[str, str | None]
    import_folders: Sequence[str]
    data: SharedData


@dataclass(frozen=True)
class OutputFile:
    """Where a worker keeps what it has printed since its last message. It outlives a crash."""

    node: str
    path: Path

    def read_after_death(self) -> str:
        """Its text, on the driver; nothing if the worker's node has gone too."""
        with suppress(OSError, RayError):
            if self.node == ray.get_runtime_context().get_node_id():
                contents = self.path.read_bytes()
            else:
                read = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": self.node})(
                    _read
                )
                contents = ray.get(read.remote(self.path), timeout=FETCH_SECONDS)
            return contents[-MOST_OUTPUT:].decode(errors="replace")
        return ""


def _read(path: Path) -> bytes:
    return path.read_bytes()


@dataclass
class Message:
    updates: list[Update] = field(default_factory=list)
    #: What the user's code has printed or warned of.
    output: str = ""
    #: In a job's first message.
    output_file: OutputFile | None = None
    job_done: bool = False
    #: The failure that has left this worker's GPU unusable.
    spoiled: dict[str, Any] | None = None
    #: Why the whole sweep must stop.
    fatal: str | None = None


class PackTrainable(tune.Trainable):
    """Trains one job. It then idles, keeping its actor warm until there is a use for it."""

    def setup(self, config: dict[str, Any], setup: Setup, node: NodeSetup) -> None:  # type: ignore[override]
        gc.freeze()  # what the libraries hold lasts as long as the worker
        gc.enable()
        set_environment(node.environment)
        sys.path += [folder for folder in node.import_folders if folder not in sys.path]
        self._file = OutputFile(ray.get_runtime_context().get_node_id(), Path(self.logdir) / "output.txt")
        # One for good, since a logger may hold on to it.
        self._output = self._file.path.open("a+", buffering=1, encoding="utf-8", errors="replace")
        faulthandler.enable(self._output)
        self._setup, self._data = replace(setup, crash_log=self._output), node.data
        self._node_checked = False
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._messages = self._work(pickle.loads(new_config["job"]))
        self._shown = {name: new_config[name] for name in ("method", "size", "rung")}
        self._metrics: dict[str, dict[str, float | None]] = {}
        return True

    def step(self) -> dict[str, Any]:
        with redirect_stdout(self._output), redirect_stderr(self._output):
            message = next(self._messages, None)
        if message is None:
            time.sleep(IDLE_POLL_SECONDS)
        else:
            self._output.seek(0)
            message.output = self._output.read()[-MOST_OUTPUT:]
            self._output.truncate(0)
            self._metrics |= {
                update.key: update.changes["metrics"]
                for update in message.updates
                if "metrics" in update.changes
            }
        # As bytes, which Tune neither flattens nor copies.
        return self._shown | self._best() | {"idle": message is None, "message": pickle.dumps(message)}

    def _best(self) -> dict[str, float]:
        """The pack's best criterion, for Tune's callbacks."""
        own, best = self._setup.task.criterion, {}
        for name in (own, retrained_name(own)):
            if values := [
                value for metrics in self._metrics.values() if (value := metrics.get(name)) is not None
            ]:
                best[name] = min(values, key=lambda value: self._setup.sign * value)
        return best

    def _work(self, job: Job) -> Iterator[Message]:
        # From here on, a death is the job's doing rather than the node's set-up.
        yield Message(output_file=self._file)
        try:
            setup = self._on_this_node()
            updates = [Update(run.key, {"provenance": self._provenance(setup)}) for run in job.runs]
            for batch, is_last in batched(work(job, setup), setup):
                updates += batch
                if not is_last:
                    yield Message(updates)
                    updates = []
            yield Message(updates, job_done=True)
        except CudaContextLost as error:
            yield Message(spoiled=error.args[0])
            raise  # Tune never reuses an actor that has raised
        except Exception as error:  # `work` keeps a run's own errors, so this one is the node's
            cause = error if isinstance(error, SweepStopped | DataError) else traceback.format_exc()
            yield Message(fatal=f"on {socket.gethostname()}: {cause}")

    def _granted(self) -> dict[str, float]:
        return cast(tune.PlacementGroupFactory, self.trial_resources).required_resources

    def _on_this_node(self) -> Setup:
        setup, granted = self._setup, self._granted()
        torch.set_num_threads(max(1, int(granted.get("CPU", 1))))
        if not self._node_checked and setup.checkpoints:
            setup.checkpoints.check_shared()
            self._data.receive()
            if (found := setup.task.prepare()) != setup.data_checksum:
                raise DataError(f"the data's checksum is {found}, but the sweep's is {setup.data_checksum}")
        self._node_checked = True
        on_gpu = granted.get("GPU") and torch.cuda.is_available()
        return replace(setup, device=torch.device("cuda" if on_gpu else "cpu"))

    def _provenance(self, setup: Setup) -> dict[str, str]:
        return provenance(setup) | {
            "gpu_share": f"{self._granted().get('GPU', 0):g}",
            "gpu": ",".join(map(str, ray.get_gpu_ids())) or "none",
            "node": self._file.node[:12],
        }
