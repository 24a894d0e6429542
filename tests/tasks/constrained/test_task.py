import pytest
import torch

from bisweep.tasks import TASKS, Pack
from bisweep.tasks.constrained.instances import INSTANCES
from bisweep.tasks.contract import check_task

#: As BASBLib and BLOCC's authors give them.
BEST_V = {
    "blocc_toy": [0.9862],
    "as_2013_01": [0.0],
    "b_1984_01": [0.889],
    "b_1991_01": [1.0],
    "b_1991_02": [2.0],
    "b_1998_03": [1.0, 0.4],
    "b_1998_05": [1.0],
    "bf_1982_01": [0.0, 0.9],
    "c_2002_02": [1.0],
    "cw_1988_01": [19.0],
    "cw_1990_02": [1.0],
    "d_1992_01": [1.0],
    "fl_1995_01": [0.75, 0.75],
    "lmp_1987_01": [1.0],
    "sib_1997_02": [4.0],
    "tmh_2007_01": [1.5],
}


def scores_at(name, v):
    task = TASKS["constrained"](problem=name)
    learner = task.learner(Pack([task.configure("gaffa")]))
    learner.state = learner.state.update(v=torch.tensor([v], dtype=torch.float64))
    return {name: float(score) for name, score in task.test(learner).items()}


@pytest.mark.parametrize("name", INSTANCES)
def test_the_published_optimum_has_no_error(name):
    assert scores_at(name, BEST_V[name])["error"] < 5e-4


def test_a_v_with_no_feasible_theta_pays_for_it():
    # θ ≤ 3v − 3 and θ ≥ 0 meet at the optimum, v = 1.
    scores = scores_at("c_2002_02", [0.9])
    assert scores["infeasibility"] == pytest.approx(0.3) and scores["error"] > 3
    assert scores["violation"] == pytest.approx(5.3)  # θ is still at 5


def test_a_v_that_is_not_finite_has_no_score():
    assert scores_at("b_1984_01", [torch.nan])["error"] == pytest.approx(torch.nan, nan_ok=True)


@pytest.mark.parametrize(("method", "steps"), [("gaffa", 300), ("blocc", 50)])
def test_a_small_grid_finds_the_optimum_of_bloccs_toy(method, steps):
    task = TASKS["constrained"](problem="blocc_toy")
    grid = [
        {"outer_lr": rate, "multiplier": weight} for rate in (0.01, 0.03, 0.1, 0.3) for weight in (0.3, 1, 3)
    ]
    learner = task.learner(Pack([task.configure(method, settings) for settings in grid]))
    for _ in range(steps):
        learner.advance()
    retrained = task.retrained(learner, *task.retraining())
    assert task.validate(retrained)["val2_error"].min() < 0.02
    torch.testing.assert_close(retrained.state.theta, learner.state.v)  # the constraint θ ≤ v binds


def test_it_keeps_the_contract():
    check_task(TASKS["constrained"](), "blocc")
