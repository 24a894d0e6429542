"""Hands out the jobs that a sweep's stages wait for, and records what comes back. Knows nothing of Ray."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.trial import Run, Update
from bisweep.orchestrator.search.pruning import RUNGS
from bisweep.orchestrator.search.rounds import Stage
from bisweep.orchestrator.training.checkpoints import Checkpoints
from bisweep.orchestrator.training.jobs import Job
from bisweep.orchestrator.training.packing import Packer

#: Deaths of its worker that a job survives, with no progress between them, before it is suspected.
DEATHS_FORGIVEN = 3


@dataclass(eq=False)
class Ticket:
    job: Job
    stage: Stage
    #: The furthest that the job's runs had come when it was queued.
    started_at_step: int


class Dispatcher:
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
        self._queue: deque[Ticket] = deque()
        self._open_jobs: dict[Stage, int] = {}
        self._next_phase()

    @property
    def finished(self) -> bool:
        return not self._open_jobs

    def take(self) -> Ticket | None:
        return self._queue.popleft() if self._queue else None

    def record(self, ticket: Ticket, updates: Sequence[Update]) -> None:
        runs: dict[str, Run] = {}
        for update in updates:
            run = runs[update.key] = self._ledger[update.key]
            update.apply(run)
            if update.at_rung:
                run.rungs[RUNGS.index(ticket.job.until) :] = [run.metrics[self._criterion]]  # type: ignore[list-item]
        self._ledger.save(list(runs.values()), updates)
        self._discard_checkpoints(list(runs.values()))

    def complete(self, ticket: Ticket) -> None:
        self._open_jobs[ticket.stage] -= 1
        if not self._open_jobs[ticket.stage]:
            del self._open_jobs[ticket.stage]
            self._advance(ticket.stage)
            self._next_phase()

    def retry(self, ticket: Ticket, cause: str | None) -> None:
        """Its worker died (with no `cause`, before it began). Halving finds a run that kills workers."""
        progressed = _furthest(ticket.job) > ticket.started_at_step
        deaths = 1 if progressed else ticket.job.deaths + (cause is not None)
        job = replace(
            ticket.job, runs=[run for run in ticket.job.runs if run.status == "unfinished"], deaths=deaths
        )
        if deaths <= DEATHS_FORGIVEN:
            self._enqueue([job] if job.runs else [], ticket.stage)
        elif len(job.runs) > 1:
            self._enqueue(replace(job, deaths=DEATHS_FORGIVEN).halves(), ticket.stage)
        else:
            failure = {"status": "failed", "stop_reason": "its worker kept dying", "error": cause or ""}
            self.record(ticket, [Update(run.key, failure) for run in job.runs])
        self.complete(ticket)

    def _next_phase(self) -> None:
        while not self._open_jobs and (stages := next(self._phases, None)) is not None:
            for stage in stages:
                self._advance(stage)

    def _advance(self, stage: Stage) -> None:
        for request in stage:
            if jobs := self._packer.jobs(request.cohort, request.due, request.until):
                self._enqueue(jobs, stage)
                return

    def _enqueue(self, jobs: Sequence[Job], stage: Stage) -> None:
        self._open_jobs[stage] = self._open_jobs.get(stage, 0) + len(jobs)
        self._queue += [Ticket(job, stage, _furthest(job)) for job in jobs]

    def _discard_checkpoints(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if run.status in ("finished", "diverged"):  # a failed run is tried again on resuming
                self._checkpoints.discard(run.key)


def _furthest(job: Job) -> int:
    return max(run.steps for run in job.runs)
