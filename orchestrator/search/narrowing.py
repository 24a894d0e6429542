"""The sampler of the space `auto`."""

import math
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.samplers import TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

#: The best trials are this share of all, and at least so many.
BEST_SHARE, FEWEST_BEST = 1 / 10, 4
#: The box around them reaches this factor further each way.
MARGIN = 2.0


class NarrowingSampler(TPESampler):
    """TPE, within the box that the best trials span.

    TPE's kernels are never narrower than about a tenth of the range. Over six decades that is too coarse for
    a step size, whose best value may lie just below where it diverges.
    """

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        space = super().infer_relative_search_space(study, trial)
        ended: list[Any] = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        finite = [each for each in ended if math.isfinite(each.value)]
        finite.sort(key=lambda each: each.value, reverse=study.direction == StudyDirection.MAXIMIZE)
        best = finite[: max(FEWEST_BEST, math.ceil(len(ended) * BEST_SHARE))]
        for name, whole in space.items() if len(best) >= FEWEST_BEST else ():
            if isinstance(whole, FloatDistribution) and whole.log:
                values = [each.params[name] for each in best]
                low, high = max(whole.low, min(values) / MARGIN), min(whole.high, max(values) * MARGIN)
                space[name] = FloatDistribution(low, high, log=True)
        return space
