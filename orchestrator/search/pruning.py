"""The rule by which runs stop early. It is asked once a whole rung has reported, so order cannot matter."""

import math

from optuna import Study
from optuna.pruners import BasePruner
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from bisweep.orchestrator.model.budget import RUNGS
from bisweep.orchestrator.search.study import rung_step

#: The share of runs that goes on from each rung. The first cut is gentle, for the sake of slow starters.
KEPT_SHARES = (1 / 2, 1 / 4)
ALWAYS_KEPT = 2


class HalvingPruner(BasePruner):
    """Keeps the best of all trials that have reached the rung. One object serves one rung of one round."""

    def __init__(self) -> None:
        self._bars: dict[int, float] = {}

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        step, sign = trial.last_step or 0, -1 if study.direction == StudyDirection.MAXIMIZE else 1
        if step not in self._bars:
            reports = (other.intermediate_values for other in study.get_trials(deepcopy=False))
            values = sorted(sign * report[step] for report in reports if step in report)
            rung = [rung_step(rung) for rung in range(len(RUNGS))].index(step)
            self._bars[step] = values[survivors(len(values), rung) - 1]
        return sign * trial.intermediate_values[step] > self._bars[step]


def survivors(count: int, rung: int) -> int:
    return min(count, max(ALWAYS_KEPT, math.ceil(count * KEPT_SHARES[rung])))


def expected_share(count: int) -> float:
    """The share of a full search's work that is left when `count` runs are pruned."""
    work, alive = float(count), count
    for rung, share in enumerate(RUNGS):
        kept = survivors(alive, rung)
        work, alive = work - (alive - kept) * (1 - share), kept
    return work / count
