"""Chooses winners on validation 2. Nothing here can see a test figure."""

from collections.abc import Iterable, Mapping

from bisweep.orchestrator.record.trial import Run


def select(runs: Iterable[Run], scores: Mapping[str, float], maximise: bool) -> dict[str, Run]:
    """The best of each group among the runs that have a score. A tie goes to the one proposed first."""
    sign = -1 if maximise else 1
    winners: dict[str, Run] = {}
    for run in runs:
        best = winners.get(run.group)
        if run.key in scores and (best is None or sign * scores[run.key] < sign * scores[best.key]):
            winners[run.group] = run
    return winners


def leaders(runs: Iterable[Run], criterion: str, maximise: bool) -> dict[str, Run]:
    """The best so far of a search that is still going: finished runs if a group has any, else live ones."""
    searched = [run for run in runs if run.role == "search" and run.metrics.get(criterion) is not None]
    found: dict[str, Run] = {}
    for status in ("unfinished", "finished"):
        scores = {run.key: run.metrics[criterion] or 0.0 for run in searched if run.status == status}
        found |= select(searched, scores, maximise)
    return found
