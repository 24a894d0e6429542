"""Chooses winners on validation 2. Nothing here can see a test figure."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from bisweep.orchestrator.model.criterion import Criterion
from bisweep.orchestrator.model.run import Run

#: The criterion of each finished run, by its key.
Scores = Mapping[str, float]

#: The best trials of a single search of `auto` run on these seeds as well as the search's own.
CONFIRMING_SEEDS = (1, 2)
#: The winners of repeated searches run on these. No search uses them, so they favour none.
FRESH_SEEDS = (1000, 1001)


def candidates_at_once(trials: int) -> int:
    """How many of a single search's best trials are confirmed."""
    return min(trials, 8, max(3, trials // 12))


def best(runs: Iterable[Run], scores: Scores, criterion: Criterion) -> Run | None:
    """The run with the best score, or the first of a tie; None if none has a score."""
    scored = (run for run in runs if run.key in scores)
    return min(scored, key=lambda run: criterion.sign * scores[run.key], default=None)


def confirmed(
    trials: Sequence[Run], repeats: Sequence[Run], scores: Scores, criterion: Criterion
) -> Run | None:
    """The trial with the best mean over its own and the confirming seeds, if it finished on all."""
    means = {}
    for trial in trials:
        further = _scores_of(trial, repeats, CONFIRMING_SEEDS, scores)
        if trial.key in scores and len(further) == len(CONFIRMING_SEEDS):
            means[trial.key] = statistics.fmean([scores[trial.key], *further])
    return best(trials, means, criterion)


def recommended(
    winners: Sequence[Run], repeats: Sequence[Run], scores: Scores, criterion: Criterion
) -> Run | None:
    """The search's winner with the best mean on the fresh seeds, of those that finished on the most."""

    def order(winner: Run) -> tuple[int, float]:
        further = _scores_of(winner, repeats, FRESH_SEEDS, scores)
        return -len(further), criterion.sign * statistics.fmean(further or [scores[winner.key]])

    return min(winners, key=order, default=None)


def leaders(runs: Iterable[Run], criterion: Criterion) -> dict[str, Run]:
    """The best so far of each group that is still searching: a finished trial, or else a live one."""
    scored = [run for run in runs if run.role == "search" and criterion.of(run) != criterion.worst]
    found: dict[str, Run] = {}
    for run in sorted(scored, key=lambda run: (run.status != "finished", criterion.loss(run))):
        if run.status in ("finished", "unfinished"):
            found.setdefault(run.group, run)
    return found


def _scores_of(trial: Run, repeats: Sequence[Run], seeds: Sequence[int], scores: Scores) -> list[float]:
    return [
        scores[run.key] for run in repeats if run.seed in seeds and run.key in scores and run.repeats(trial)
    ]
