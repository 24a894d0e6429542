"""A job is one Tune trial's work: a pack of runs, to be resumed from their checkpoints and trained on."""

import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from bisweep.errors import SweepStopped
from bisweep.methods import Settings, UsageError
from bisweep.orchestrator.record.trial import Run, Update
from bisweep.orchestrator.training.loop import Conditions, Row, Training


@dataclass(frozen=True)
class Job:
    runs: Sequence[Run]
    #: The share of the budget to train up to.
    until: float = 1.0
    gpu_share: float = 0.0
    #: How many workers have died on it since it last made progress.
    deaths: int = 0

    def halves(self) -> list["Job"]:
        middle = len(self.runs) // 2
        return [replace(self, runs=self.runs[:middle]), replace(self, runs=self.runs[middle:])]


def work(job: Job, conditions: Conditions, kinds: Mapping[str, type[Settings]]) -> Iterator[list[Update]]:
    """Train the job's runs. `kinds` maps their method's name to its class.

    A pack that raises, for lack of memory or for one row's settings, is halved and tried again, so that
    only the runs at fault fail.
    """
    ended: set[str] = set()
    try:
        for rows, saved in _resume(job, conditions, kinds):
            for news in Training(conditions, rows, saved).train(job.until):
                ended |= {update.key for update in news if update.at_rung or "status" in update.changes}
                yield news
        return
    except SweepStopped:
        raise
    except Exception as error:
        failure = describe(error)
    # Out of the handler, the traceback no longer holds the pack's tensors.
    torch.cuda.empty_cache()
    left = [run for run in job.runs if run.key not in ended]
    if len(left) > 1:
        for half in replace(job, runs=left).halves():
            yield from work(half, conditions, kinds)
    else:
        yield [Update(run.key, failure) for run in left]


def describe(error: Exception) -> dict[str, Any]:
    """The changes that mark a run as failed."""
    if isinstance(error, UsageError):
        return {"status": "failed", "stop_reason": str(error), "error": str(error)}
    reason = f"{type(error).__name__}: {error}".splitlines()[0]
    return {"status": "failed", "stop_reason": reason, "error": "".join(traceback.format_exception(error))}


def _resume(
    job: Job, conditions: Conditions, kinds: Mapping[str, type[Settings]]
) -> Iterator[tuple[list[Row], list[dict[str, Any]]]]:
    """Rows and their checkpoints, by step: a death in mid-save leaves some rows behind the others."""
    by_step: dict[int | None, list[tuple[Row, Any]]] = defaultdict(list)
    for run in job.runs:
        saved = conditions.checkpoints.newest(run.key) if conditions.checkpoints else None
        row = Row(run, kinds[run.method].create(run.settings))
        by_step[saved["clock"]["steps"] if saved else None].append((row, saved))
    while by_step:
        _, members = by_step.popitem()
        yield [row for row, _ in members], [saved for _, saved in members if saved]
