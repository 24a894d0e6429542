"""The outcome of each of a method's repeated searches, and the score on which they are ranked."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from bisweep.orchestrator.analysis.ranking import Ranking, rank
from bisweep.orchestrator.model.run import START, Run
from bisweep.orchestrator.model.spec import Look, SweepSpec
from bisweep.tasks.display import COMMON_SCORES, RETRAINED, bare


class Search(NamedTuple):
    #: Its best trial, and that trial's run on test. Both are None if no trial finished.
    trial: Run | None
    final: Run | None
    #: The starting point on its seed, if that was needed.
    start: Run | None

    @property
    def has_result(self) -> bool:
        return bool(self.final and (self.final.status == "finished" or self.final.test))

    @property
    def scored(self) -> Run | None:
        """The run whose scores count: a search that found nothing is worth its starting point."""
        return self.final if self.has_result else self.start

    def score(self, key: str) -> float:
        """One of its scores; NaN if that is not finite."""
        value = self.scored.score(key) if self.scored else None
        return math.nan if value is None else value


def searches_of(runs: Sequence[Run], counts: Mapping[str, int]) -> dict[str, list[Search]]:
    """The first so many searches of each group."""
    trials = {(run.group, run.search): run for run in runs if run.best_of_search}
    starts = {run.seed: run for run in runs if (run.role, run.group) == ("control", START)}
    finals = {
        (run.group, run.search): run
        for run in runs
        if run.scores_a_search and (trial := trials.get((run.group, run.search))) and run.repeats(trial)
    }
    return {
        group: [
            Search(trials.get((group, number)), finals.get((group, number)), starts.get(number))
            for number in range(count)
        ]
        for group, count in counts.items()
    }


def test_keys(spec: SweepSpec, runs: Iterable[Run]) -> list[str]:
    """The test scores that these runs recorded, in the declared order with the retrained ones first."""
    recorded = dict.fromkeys(name for run in runs for name in run.test)
    own = dict.fromkeys(
        [*spec.display.scores, *COMMON_SCORES, *(name.removeprefix(RETRAINED) for name in recorded)]
    )
    return [f"test_{name}" for name in (*(RETRAINED + name for name in own), *own) if name in recorded]


def higher_is_better(spec: SweepSpec, key: str) -> bool | None:
    is_criterion = bare(key).removeprefix(RETRAINED) == bare(spec.criterion.own)
    return spec.criterion.maximise if is_criterion else spec.display.score(key).higher_is_better


def usual_measure(spec: SweepSpec, recorded: Sequence[str]) -> str:
    """The key to rank on: the criterion's counterpart on test, another test score, or the criterion."""
    preferred = [
        f"test_{spec.criterion.on_test}",
        *(key for key in recorded if spec.display.score(key).of_split),
    ]
    able = (key for key in preferred if key in recorded and higher_is_better(spec, key) is not None)
    return next(able, spec.criterion.name)


def rank_searches(
    spec: SweepSpec, searches: Mapping[str, Sequence[Search]], key: str, looks: Sequence[Look]
) -> Ranking:
    """Test the methods that have a result in some search."""
    scores = {
        name: [search.score(key) for search in own]
        for name, own in searches.items()
        if any(search.has_result and not math.isnan(search.score(key)) for search in own)
    }
    return rank(scores, looks, bool(higher_is_better(spec, key)), spec.display.score(key).floor)


def in_doubt(spec: SweepSpec, runs: Sequence[Run], counts: Mapping[str, int]) -> list[str]:
    """The groups that these searches have not shown to be behind. The verdict repeats this very test."""
    key = usual_measure(spec, test_keys(spec, (run for run in runs if run.scores_a_search)))
    doubtful = rank_searches(spec, searches_of(runs, counts), key, spec.looks).in_doubt()
    return [group for group in counts if group in doubtful]
