"""Hands out the jobs that a sweep's stages wait for, and records what comes back. Knows nothing of Ray."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from bisweep.orchestrator.planning.budget import RUNGS
from bisweep.orchestrator.record.learned import keep
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.trial import Run, Update
from bisweep.orchestrator.search.rounds import Stage
from bisweep.orchestrator.training.checkpoints import Checkpoints
from bisweep.orchestrator.training.jobs import Job
from bisweep.orchestrator.training.packing import Packer

#: Deaths of its worker that a job survives, with no progress between them, before it is suspected.
DEATHS_FORGIVEN = 3


class JobQueue:
    def __init__(
        self,
        phases: Iterator[list[Stage]],
        ledger: Ledger,
        packer: Packer,
        checkpoints: Checkpoints,
        criterion: str,
    ) -> None:
        """The stages of one phase run side by side; the next phase is asked for when they have all ended."""
        self._phases = phases
        self._ledger = ledger
        self._packer = packer
        self._checkpoints = checkpoints
        self._criterion = criterion
        self._waiting: deque[Job] = deque()
        #: For each job that has not ended: its stage, and how far its runs had come when it was queued.
        self._open: dict[Job, tuple[Stage, int]] = {}
        self._next_phase()

    @property
    def finished(self) -> bool:
        return not self._open

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def fixed_slots(self) -> int | None:
        placement = self._packer.placement
        return placement.slots if placement.is_fixed else None

    def take(self) -> Job | None:
        return self._waiting.popleft() if self._waiting else None

    def gpu_share(self, job: Job) -> float:
        return self._packer.placement.gpu_share(job.gpu_share, len(self._open))

    def record(self, job: Job, updates: Sequence[Update]) -> None:
        runs: dict[str, Run] = {}
        for update in updates:
            run = runs[update.key] = self._ledger[update.key]
            if 0 < job.gpu_share < 1 and update.changes.get("stop_reason", "").startswith("OutOfMemoryError"):
                self._enqueue([Job([run], job.until, gpu_share=1.0)], self._open[job][0])
                continue
            for kind in update.outputs:
                keep(self._ledger.folder, run.key, kind, self._checkpoints.read_output(run.key, kind))
            update.apply(run)
            if update.points and update.points[0][0] == 0:
                run.start = update.points[0][1].get(self._criterion)
            if update.at_rung:
                run.rungs[RUNGS.index(job.until) :] = [run.metrics[self._criterion]]  # type: ignore[list-item]
        self._ledger.save(list(runs.values()), updates)
        for run in runs.values():
            if run.status in ("finished", "diverged"):  # a failed run is tried again on resuming
                self._checkpoints.discard(run.key)

    def complete(self, job: Job) -> None:
        stage, _ = self._open.pop(job)
        if not any(other is stage for other, _ in self._open.values()):
            self._advance(stage)
            self._next_phase()

    def retry(self, job: Job, cause: str | None) -> None:
        """Its worker died (with no `cause`, before it began)."""
        stage, queued_at = self._open[job]
        deaths = 1 if _furthest(job) > queued_at else job.deaths + (cause is not None)
        if deaths > DEATHS_FORGIVEN:
            self.blame(
                job, {"status": "failed", "stop_reason": "its worker kept dying", "error": cause or ""}
            )
            return
        left = replace(job, runs=_unfinished(job), deaths=deaths)
        self._enqueue([left] if left.runs else [], stage)
        self.complete(job)

    def blame(self, job: Job, failure: dict[str, Any]) -> None:
        """One of its runs ruins workers. The job is halved until that run is alone, and fails."""
        left = replace(job, runs=_unfinished(job), deaths=DEATHS_FORGIVEN)
        if len(left.runs) > 1:
            self._enqueue(left.halves(), self._open[job][0])
        else:
            self.record(job, [Update(run.key, failure) for run in left.runs])
        self.complete(job)

    def _next_phase(self) -> None:
        while not self._open and (stages := next(self._phases, None)) is not None:
            for stage in stages:
                self._advance(stage)

    def _advance(self, stage: Stage) -> None:
        for job in stage:
            if packs := self._packer.cut(job):
                self._enqueue(packs, stage)
                return

    def _enqueue(self, jobs: Sequence[Job], stage: Stage) -> None:
        self._open |= {job: (stage, _furthest(job)) for job in jobs}
        self._waiting += jobs


def _unfinished(job: Job) -> list[Run]:
    return [run for run in job.runs if run.status == "unfinished"]


def _furthest(job: Job) -> int:
    return max(run.steps for run in job.runs)
