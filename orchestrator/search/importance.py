"""Which settings mattered in a search, by Optuna's importances."""

import math

import optuna
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from optuna.trial import FrozenTrial, TrialState, create_trial

from bisweep.orchestrator.search.study import quiet_optuna

FEWEST_TRIALS = 12
#: The trials that count as the best.
BEST_SHARE = 0.2


def importances(study: optuna.Study) -> dict[str, float]:
    """Each setting's share, the largest first. Empty where there is too little to go on.

    Optuna leaves out the trials that were pruned or diverged, and with them the settings that caused it. So
    it is asked about a copy in which those rank last.
    """
    ended = [trial for trial in study.get_trials(deepcopy=False) if trial.state.is_finished()]
    sign = -1 if study.direction == optuna.study.StudyDirection.MAXIMIZE else 1
    orders = sorted({_order(trial, sign) for trial in ended})
    if len(ended) < FEWEST_TRIALS or len(orders) < 2 or len(ended[0].params) < 2:
        return {}
    places = {order: place for place, order in enumerate(orders)}
    with quiet_optuna():
        ranked = optuna.create_study(sampler=optuna.samplers.RandomSampler())
        ranked.add_trials(
            create_trial(
                params=trial.params, distributions=trial.distributions, value=places[_order(trial, sign)]
            )
            for trial in ended
        )
    # The quantile must not reach the last place, which many trials may share.
    able = sum(_order(trial, sign) < orders[-1] for trial in ended)
    evaluator = PedAnovaImportanceEvaluator(target_quantile=min(BEST_SHARE, (able - 0.5) / len(ended)))
    return get_param_importances(ranked, evaluator=evaluator)


def _order(trial: FrozenTrial, sign: int) -> tuple[float, float]:
    """A trial's place: the finished come first, then the pruned by how far they came, then the rest."""
    if trial.value is None or not math.isfinite(trial.value):
        return math.inf, 0.0
    return -math.inf if trial.state == TrialState.COMPLETE else -(trial.last_step or 0), sign * trial.value
