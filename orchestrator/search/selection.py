"""Chooses winners on validation 2. Nothing here can see a test figure."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.trial import Run

#: The best trials run on these seeds as well as the search's own.
CONFIRMING_SEEDS = (1, 2)


def candidates_at_once(trials: int) -> int:
    """How many of a search's best trials are confirmed."""
    return min(trials, 8, max(3, trials // 12))


def confirming_runs(outline: Outline, group: str) -> int:
    """How many are expected."""
    return outline.confirm * len(CONFIRMING_SEEDS) * candidates_at_once(outline.groups[group].trials)


def ranked(runs: Iterable[Run], outline: Outline) -> list[Run]:
    """Those that finished, best first. A tie goes to the one proposed first."""
    sign = -1 if outline.maximise else 1
    finished = (run for run in runs if run.status == "finished")
    return sorted(finished, key=lambda run: sign * (run.metrics[outline.criterion] or 0.0))


def select(runs: Sequence[Run], scores: Mapping[str, float], outline: Outline) -> dict[str, Run]:
    """The best trial of each group. `scores` has the criterion of each finished run, by its key.

    Where trials are confirmed, it is the one with the best mean among those that finished on every seed.
    """
    trials = [run for run in runs if run.role == "search" and run.key in scores]
    if outline.confirm:
        repeats = [run for run in runs if run.role == "confirm" and run.key in scores]
        found = {trial.key: [scores[run.key] for run in repeats if run.repeats(trial)] for trial in trials}
        scores = {
            key: statistics.fmean([scores[key], *values])
            for key, values in found.items()
            if len(values) == len(CONFIRMING_SEEDS)
        }
    return _best_of_each_group(trials, scores, outline.maximise)


def leaders(runs: Iterable[Run], criterion: str, maximise: bool) -> dict[str, Run]:
    """The best so far of a search that is still going: finished runs if a group has any, else live ones."""
    searched = [run for run in runs if run.role == "search" and run.metrics.get(criterion) is not None]
    found: dict[str, Run] = {}
    for status in ("unfinished", "finished"):
        scores = {run.key: run.metrics[criterion] or 0.0 for run in searched if run.status == status}
        found |= _best_of_each_group(searched, scores, maximise)
    return found


def _best_of_each_group(runs: Iterable[Run], scores: Mapping[str, float], maximise: bool) -> dict[str, Run]:
    sign = -1 if maximise else 1
    winners: dict[str, Run] = {}
    for run in runs:
        best = winners.get(run.group)
        if run.key in scores and (best is None or sign * scores[run.key] < sign * scores[best.key]):
            winners[run.group] = run
    return winners
