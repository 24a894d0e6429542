import math

import pytest
import torch
from sklearn.linear_model import Lasso, lasso_path

from bisweep.methods import METHODS
from bisweep.tasks import TASKS, Pack
from bisweep.tasks.contract import check_task

TASK, CPU = TASKS["lasso"](), torch.device("cpu")
TRAIN, VAL2 = ([part.numpy() for part in TASK.data(split, 0, CPU)] for split in ("train", "val2"))


def trained(task, method, steps, **settings):
    learner = task.learner(Pack([task.configure(method, settings)]))
    for _ in range(steps):
        learner.advance()
    return task.retrained(learner, *task.retraining())


def test_one_learned_penalty_is_as_good_as_the_best_on_scikit_learns_path():
    learner = trained(TASK, "aid_cg", 60)
    exact = Lasso(math.exp(learner.state.v), fit_intercept=False, tol=1e-10).fit(*TRAIN).coef_
    assert learner.state.theta[0].numpy() == pytest.approx(exact, abs=1e-3)
    best = ((VAL2[0] @ lasso_path(*TRAIN)[1] - VAL2[1][:, None]) ** 2).mean(axis=0).min()
    assert TASK.validate(learner)["val2_loss"] <= 1.01 * best


@pytest.mark.parametrize("penalties", ["each", "groups"])
def test_many_penalties_come_near_the_noise(penalties):
    task = TASKS["lasso"](penalties=penalties)
    assert task.validate(trained(task, "aid_cg", 30, outer_lr=10.0))["val2_loss"] < 0.31


def test_it_keeps_the_contract_and_refuses_the_methods_for_a_smooth_g():
    check_task(TASKS["lasso"](penalties="groups", features=25), "meha")
    refused = TASK.preflight({name: METHODS[name]() for name in ("bome", "itd")}).refused
    assert list(refused) == ["bome"]


@pytest.mark.parametrize("sizes", [{}, {"features": 1000}, {"rows": 20}, {"rows": 1000, "features": 20}])
def test_the_largest_step_size_that_auto_tries_is_stable_on_every_seed(sizes):
    task = TASKS["lasso"](**sizes)
    for seed in range(5):
        assert 0.2 * torch.linalg.matrix_norm(task.data("train", seed, CPU)[0], 2) ** 2 / task.rows < 2


def test_the_oracle_fits_the_true_features_alone():
    learner = TASK.learner(Pack([TASK.controls()["true_support"]]))
    learner.advance()
    scores = TASK.validate(learner)
    assert scores["val2_nonzero"] == 10 and scores["val2_loss"] < 0.3
