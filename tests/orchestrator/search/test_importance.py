import math

import optuna
import pytest

from bisweep.orchestrator.search.importance import importances
from bisweep.orchestrator.search.study import quiet_optuna


def study_of(objective, trials=60, direction="minimize"):
    with quiet_optuna():
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), direction=direction)
        study.optimize(lambda trial: objective(*(trial.suggest_float(name, 0, 1) for name in "ab")), trials)
    return study


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_the_setting_that_decides_the_score_comes_first(direction):
    shares = importances(study_of(lambda a, b: b + a / 100, direction=direction))
    assert list(shares) == ["b", "a"]
    assert shares["b"] > 0.8
    assert sum(shares.values()) == pytest.approx(1)


def test_a_setting_that_makes_trials_diverge_matters():
    assert importances(study_of(lambda a, b: math.inf if a > 0.15 else b))["a"] > 0.8


def test_too_few_trials_or_no_differences_give_nothing():
    assert importances(study_of(lambda a, b: a, trials=5)) == importances(study_of(lambda a, b: 1.0)) == {}
