"""A job is one Tune trial's work: a pack of runs, to be resumed from their checkpoints and trained on."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from bisweep.errors import SweepStopped
from bisweep.orchestrator.model.budget import RUNGS
from bisweep.orchestrator.model.run import Run, Update
from bisweep.orchestrator.training.devices import has_lost_context, repeatably
from bisweep.orchestrator.training.failures import RUN_ERRORS, from_exception
from bisweep.orchestrator.training.loop import Training
from bisweep.orchestrator.training.references import is_reference, train_reference
from bisweep.orchestrator.training.setup import Setup
from bisweep.tasks import Retraining
from bisweep.watchdog import Stalled, Watchdog

BATCH_SECONDS = 1.5


class CudaContextLost(Exception):
    """A pack has left this process unable to use its GPU. The argument is the pack's failure."""


@dataclass(frozen=True, eq=False)
class Job:
    """Runs to train. A stage asks for its done runs too, so that a resumed sweep cuts the same packs."""

    runs: Sequence[Run]
    #: The share of the budget to train up to.
    until: float = 1.0
    #: How to train θ afresh once the runs get there, if they are scored that way.
    recipe: Retraining | None = None
    #: How many searches of its method go on at once. Together they need keep the workers busy.
    siblings: int = 1
    #: The least of a GPU that it needs; 0 on cores.
    gpu_share: float = 0.0
    #: How many workers have died on it since it last made progress.
    deaths: int = 0

    def due(self) -> list[Run]:
        """The runs that have yet to get there."""
        rung = RUNGS.index(self.until) if self.until in RUNGS else len(RUNGS)
        return [run for run in self.runs if run.status == "unfinished" and len(run.rungs) <= rung]

    def halves(self) -> list["Job"]:
        middle = len(self.runs) // 2
        return [replace(self, runs=self.runs[:middle]), replace(self, runs=self.runs[middle:])]

    def singles(self) -> list["Job"]:
        return [replace(self, runs=[run]) for run in self.runs]


def work(job: Job, setup: Setup) -> Iterator[list[Update]]:
    """Train the job's runs.

    A pack that raises, for lack of memory or for one member's settings, is split and tried again, so that
    only the runs at fault fail.
    """
    ended: set[str] = set()
    method = job.runs[0].method
    watchdog = Watchdog(setup.stall_seconds, suspicious=method in setup.stalled, crash_log=setup.crash_log)

    def unended() -> Job:
        return replace(job, runs=[run for run in job.runs if run.key not in ended])

    try:
        for news in watchdog.guard(repeatably(setup.device, lambda: _train(unended(), setup, watchdog))):
            ended |= {update.key for update in news if update.at_rung or "status" in update.changes}
            yield news
        return
    except SweepStopped:
        raise
    except RUN_ERRORS as error:
        failure, has_stalled = from_exception(error), isinstance(error, Stalled)
    # Out of the handler, the traceback no longer holds the pack's tensors.
    if has_lost_context(setup.device):
        raise CudaContextLost(failure)
    torch.cuda.empty_cache()
    if has_stalled:
        setup.stalled.add(method)
    if len((left := unended()).runs) > 1:
        for part in left.singles() if has_stalled else left.halves():  # each stall costs a long wait
            yield from work(part, setup)
    else:
        yield [Update(run.key, failure) for run in left.runs]


def batched(news: Iterator[list[Update]], setup: Setup) -> Iterator[tuple[list[Update], bool]]:
    """The news of a second or so at a time, each with whether it is the last. Each costs a transaction."""
    batch, since = [], time.monotonic()
    try:
        for updates in news:
            batch += updates
            if time.monotonic() - since >= min(BATCH_SECONDS, setup.checkpoint_seconds):
                yield batch, False
                batch, since = [], time.monotonic()
    except Exception:
        yield batch, False
        raise
    yield batch, True


def _train(job: Job, setup: Setup, watchdog: Watchdog) -> Iterator[list[Update]]:
    if is_reference(setup.kinds[job.runs[0].method]):
        yield from train_reference(setup, job.runs[0], job.recipe, watchdog)
        return
    for runs, saved in _resume(job, setup):
        yield from Training(setup, runs, saved, job.recipe, watchdog).train(job.until)


def _resume(job: Job, setup: Setup) -> Iterator[tuple[list[Run], list[dict[str, Any]]]]:
    """Runs and their checkpoints, by step: a death in mid-save leaves some runs behind the others."""
    by_step: dict[int | None, list[tuple[Run, Any]]] = defaultdict(list)
    for run in job.runs:
        saved = setup.checkpoints.newest(run.key) if setup.checkpoints else None
        by_step[saved["clock"]["steps"] if saved else None].append((run, saved))
    while by_step:
        _, members = by_step.popitem()
        yield [run for run, _ in members], [saved for _, saved in members if saved]
