"""The Tune trainable that works through jobs. Its actor is reused, so data is loaded once a worker."""

import pickle
import socket
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import ray
import torch
from ray import tune

from bisweep.errors import SweepStopped
from bisweep.methods import Settings
from bisweep.orchestrator.execution.cluster import set_environment
from bisweep.orchestrator.planning.budget import Budget
from bisweep.orchestrator.record.provenance import device_name, software
from bisweep.orchestrator.record.trial import Update
from bisweep.orchestrator.training.checkpoints import Checkpoints
from bisweep.orchestrator.training.jobs import Job, work
from bisweep.orchestrator.training.loop import Conditions
from bisweep.tasks import DataError, Task

REPORT_SECONDS = 1.5
IDLE_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Assignment:
    """What every job of a sweep needs. It reaches each worker once, through Ray's object store."""

    task: Task
    kinds: Mapping[str, type[Settings]]
    budget: Budget
    data_checksum: str
    checkpoints: Checkpoints
    checkpoint_seconds: float
    environment: Mapping[str, str | None]


@dataclass
class Report:
    updates: list[Update] = field(default_factory=list)
    job_done: bool = False
    #: Why the whole sweep must stop.
    fatal: str | None = None


class PackTrainable(tune.Trainable):
    """Once its job is done it idles, keeping its actor warm until the scheduler has a use for it."""

    def setup(self, config: dict[str, Any], assignment: Assignment) -> None:  # type: ignore[override]
        set_environment(assignment.environment)
        self._assignment = assignment
        self._node_checked = False
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._reports = self._work(pickle.loads(new_config["job"]))
        return True

    def step(self) -> dict[str, Any]:
        report = next(self._reports, None)
        if report is None:
            time.sleep(IDLE_POLL_SECONDS)
        # As bytes, which Tune neither flattens nor copies.
        return {"report": pickle.dumps(report)}

    def _work(self, job: Job) -> Iterator[Report]:
        yield Report()  # from here on, a death is the job's doing rather than the node's set-up
        report, reported_at = Report(), time.monotonic()
        try:
            conditions = self._conditions()
            provenance = {"provenance": self._provenance(conditions.device)}
            report.updates += [Update(run.key, provenance) for run in job.runs]
            for news in work(job, conditions, self._assignment.kinds):
                report.updates += news
                if time.monotonic() - reported_at >= min(REPORT_SECONDS, conditions.checkpoint_seconds):
                    yield report
                    report, reported_at = Report(), time.monotonic()
            report.job_done = True
        except Exception as error:  # `work` keeps a run's own errors, so this one is the node's
            cause = error if isinstance(error, SweepStopped | DataError) else traceback.format_exc()
            report.fatal = f"on {socket.gethostname()}: {cause}"
        yield report

    def _granted(self) -> dict[str, float]:
        return cast(tune.PlacementGroupFactory, self.trial_resources).required_resources

    def _conditions(self) -> Conditions:
        assignment = self._assignment
        granted = self._granted()
        torch.set_num_threads(max(1, int(granted.get("CPU", 1))))
        if not self._node_checked:
            assignment.checkpoints.check_shared()
            if (found := assignment.task.prepare()) != (expected := assignment.data_checksum):
                raise DataError(f"the data's checksum is {found}, but the sweep's is {expected}")
        self._node_checked = True
        device = torch.device("cuda" if granted.get("GPU") and torch.cuda.is_available() else "cpu")
        return Conditions(
            assignment.task, assignment.budget, device, assignment.checkpoints, assignment.checkpoint_seconds
        )

    def _provenance(self, device: torch.device) -> dict[str, str]:
        return software() | {
            "device": device_name(device),
            "threads": str(torch.get_num_threads()),
            "gpu_share": f"{self._granted().get('GPU', 0):g}",
            "node": ray.get_runtime_context().get_node_id()[:12],
            "data_checksum": self._assignment.data_checksum,
        }
