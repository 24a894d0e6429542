"""A job is one Tune trial's work: a pack of runs, to be resumed from their checkpoints and trained on."""

import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from bisweep.errors import SweepStopped
from bisweep.methods import UsageError
from bisweep.orchestrator.planning.budget import RUNGS
from bisweep.orchestrator.record.trial import Run, Update
from bisweep.orchestrator.training.loop import Setup, Training
from bisweep.orchestrator.training.machine import is_spoiled


class GpuSpoiled(Exception):
    """A pack has left this process unable to use its GPU. The argument is what `describe` made of it."""


@dataclass(frozen=True, eq=False)
class Job:
    """A stage asks for all its runs, done or not, so that a resumed sweep cuts the same packs from them."""

    runs: Sequence[Run]
    #: The share of the budget to train up to.
    until: float = 1.0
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


def work(job: Job, setup: Setup) -> Iterator[list[Update]]:
    """Train the job's runs.

    A pack that raises, for lack of memory or for one row's settings, is halved and tried again, so that
    only the runs at fault fail.
    """
    ended: set[str] = set()
    try:
        for runs, saved in _resume(job, setup):
            for news in Training(setup, runs, saved).train(job.until):
                ended |= {update.key for update in news if update.at_rung or "status" in update.changes}
                yield news
        return
    except SweepStopped:
        raise
    except Exception as error:
        failure = describe(error)
    # Out of the handler, the traceback no longer holds the pack's tensors.
    if is_spoiled(setup.device):
        raise GpuSpoiled(failure)
    torch.cuda.empty_cache()
    left = [run for run in job.runs if run.key not in ended]
    if len(left) > 1:
        for half in replace(job, runs=left).halves():
            yield from work(half, setup)
    else:
        yield [Update(run.key, failure) for run in left]


def describe(error: Exception) -> dict[str, Any]:
    """The changes that mark a run as failed."""
    if isinstance(error, UsageError):
        return {"status": "failed", "stop_reason": str(error), "error": str(error)}
    reason = f"{type(error).__name__}: {error}".splitlines()[0]
    return {"status": "failed", "stop_reason": reason, "error": "".join(traceback.format_exception(error))}


def _resume(job: Job, setup: Setup) -> Iterator[tuple[list[Run], list[dict[str, Any]]]]:
    """Runs and their checkpoints, by step: a death in mid-save leaves some runs behind the others."""
    by_step: dict[int | None, list[tuple[Run, Any]]] = defaultdict(list)
    for run in job.runs:
        saved = setup.checkpoints.newest(run.key) if setup.checkpoints else None
        by_step[saved["clock"]["steps"] if saved else None].append((run, saved))
    while by_step:
        _, members = by_step.popitem()
        yield [run for run, _ in members], [saved for _, saved in members if saved]
