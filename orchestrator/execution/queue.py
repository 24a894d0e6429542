"""Hands out the jobs that a sweep's stages wait for, and records what comes back. Knows nothing of Ray."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from bisweep.orchestrator.model.budget import RUNGS
from bisweep.orchestrator.model.criterion import Criterion
from bisweep.orchestrator.model.run import Run, Update
from bisweep.orchestrator.search.stages import Stage
from bisweep.orchestrator.store.checkpoints import Checkpoints
from bisweep.orchestrator.store.learned import keep
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.training.failures import failure, found_gpu_taken
from bisweep.orchestrator.training.jobs import Job
from bisweep.orchestrator.training.packing import Packer, Placement

#: Deaths of its worker that a job survives, with no progress between them, before it is suspected.
DEATHS_FORGIVEN = 3


class JobQueue:
    def __init__(
        self,
        phases: Iterator[list[Stage]],
        ledger: Ledger,
        checkpoints: Checkpoints,
        criterion: Criterion,
        on_news: Callable[[Run], None] = lambda run: None,
    ) -> None:
        """Go through the phases as far as the first work that is still to do.

        `on_news` hears of each run that has news, before that is saved.
        """
        self._phases = phases
        self._ledger = ledger
        self._checkpoints = checkpoints
        self._criterion = criterion
        self._on_news = on_news
        self._packer: Packer | None = None
        self._shares_gpus = True
        self._waiting: deque[Job] = deque()
        #: For each job that has not ended: its stage, and how far its runs had come when it was queued.
        self._open: dict[Job, tuple[Stage, int]] = {}
        self._jobs_of: Counter[Stage] = Counter()
        self._next_phase()

    def start(self, packer: Packer) -> None:
        """Cut jobs into packs from now on. Until workers are there, it is not known what suits them."""
        self._packer = packer
        for job in [self._waiting.popleft() for _ in range(self.waiting)]:
            self._enqueue(packer.cut(job), self._open[job][0])
            self.complete(job)

    @property
    def finished(self) -> bool:
        return not self._open

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def placement(self) -> Placement:
        assert self._packer
        return self._packer.placement

    def take(self) -> Job | None:
        return self._waiting.popleft() if self._waiting else None

    def gpu_share(self, job: Job) -> float:
        return self.placement.gpu_share(job.gpu_share, len(self._open)) if self._shares_gpus else 1.0

    def record(self, job: Job, updates: Sequence[Update]) -> None:
        """Apply the news of a job's runs, and save them."""
        runs: dict[str, Run] = {}
        for update in updates:
            run = runs[update.key] = self._ledger[update.key]
            # Whatever the error, since CUDA's libraries have many for the memory that a neighbour took.
            if 0 < job.gpu_share < 1 and update.changes.get("status") == "failed":
                self._enqueue([replace(job, runs=[run], gpu_share=1.0)], self._open[job][0])
                continue
            for kind in update.changes.get("outputs", ()):
                keep(self._ledger.folder, run.key, kind, self._checkpoints.read_output(run.key, kind))
            update.apply(run)
            self._criterion.check_test(run)
            if update.points and update.points[0][0] == 0:
                run.start = update.points[0][1].get(self._criterion.own)
            if update.at_rung:
                run.rungs[RUNGS.index(job.until) :] = [self._criterion.of(run)]
            self._on_news(run)
        self._ledger.save(list(runs.values()), updates)
        for run in runs.values():
            if run.status in ("finished", "diverged"):  # a failed run is tried again on resuming
                self._checkpoints.discard(run.key)

    def complete(self, job: Job) -> None:
        stage, _ = self._open.pop(job)
        self._jobs_of[stage] -= 1
        if not self._jobs_of[stage]:
            self._advance(stage)
            self._next_phase()

    def retry(self, job: Job, cause: str | None) -> None:
        """Queue a job again whose worker has died without a trace; with no `cause`, before it began."""
        stage, queued_at = self._open[job]
        deaths = 1 if _furthest(job) > queued_at else job.deaths + (cause is not None)
        if deaths > DEATHS_FORGIVEN:
            reason = f"its worker died {deaths} times, as when memory runs out or the code calls os._exit"
            self.isolate_failure(job, failure(reason, f"{reason}. The last time:\n{cause}"))
            return
        left = replace(job, runs=_unfinished(job), deaths=deaths)
        self._enqueue([left] if left.runs else [], stage)
        self.complete(job)

    def isolate_failure(self, job: Job, changes: dict[str, Any]) -> None:
        """Find the run that ruins workers: try each run alone, and fail one that does so again."""
        left = replace(job, runs=_unfinished(job), deaths=DEATHS_FORGIVEN)
        if 0 < job.gpu_share < 1 and left.runs:  # a neighbour may be at fault
            self._shares_gpus &= not found_gpu_taken(changes)
            self._enqueue([replace(left, gpu_share=1.0)], self._open[job][0])
        elif len(left.runs) > 1:
            self._enqueue(left.singles(), self._open[job][0])
        else:
            self.record(job, [Update(run.key, changes) for run in left.runs])
        self.complete(job)

    def _next_phase(self) -> None:
        while not self._open and (stages := next(self._phases, None)) is not None:
            for stage in stages:
                self._advance(stage)

    def _advance(self, stage: Stage) -> None:
        if job := next((job for job in stage if job.due()), None):
            self._enqueue(self._packer.cut(job) if self._packer else [job], stage)

    def _enqueue(self, jobs: Sequence[Job], stage: Stage) -> None:
        self._open |= {job: (stage, _furthest(job)) for job in jobs}
        self._jobs_of[stage] += len(jobs)
        self._waiting += jobs


def _unfinished(job: Job) -> list[Run]:
    return [run for run in job.runs if run.status == "unfinished"]


def _furthest(job: Job) -> int:
    return max(run.steps for run in job.runs)
