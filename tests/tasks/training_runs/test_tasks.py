import pytest
import torch

from bisweep.tasks import TASKS, Pack
from bisweep.tasks.contract import check_task
from bisweep.tasks.training_runs.mlp import Mlp

MAML, SCHEDULE = TASKS["maml-sinusoid"](), TASKS["schedule-digits"]()


def trained(task, settings, steps):
    learner = task.learner(Pack([settings]))
    for _ in range(steps):
        learner.advance()
    return learner


def test_the_flat_network_is_torchs():
    layers = torch.nn.Linear(1, 4), torch.nn.Linear(4, 2)
    theta = torch.cat([x.flatten() for layer in layers for x in (layer.weight.T, layer.bias)])
    x = torch.randn(5, 1)
    torch.testing.assert_close(Mlp((1, 4, 2), torch.relu)(theta[None], x)[0], layers[1](layers[0](x).relu()))


def test_maml_keeps_the_contract():
    check_task(TASKS["maml-sinusoid"](waves=2), "itd")


def test_maml_adapts_better_than_a_network_that_was_fitted_to_all_waves():
    maml, pretrained = (
        trained(MAML, settings, 300) for settings in (MAML.configure("itd"), MAML.controls()["pretrained"])
    )
    loss = MAML.validate(maml)["val2_loss"]
    assert loss < 0.75 * MAML.validate(pretrained)["val2_loss"]
    assert MAML.validate(MAML.retrained(maml, *MAML.retraining()))["val2_loss"] == loss


def test_retraining_is_the_run_that_replay_differentiates():
    learner = SCHEDULE.learner(Pack([SCHEDULE.configure("replay")]))
    learner.set_v(torch.linspace(2, 0, 50)[None])
    retrained = SCHEDULE.retrained(learner, *SCHEDULE.retraining())
    learner.advance()
    torch.testing.assert_close(retrained.state.theta, learner.state.theta)
    assert 0.5 < learner.final_scores()["smoothness"] <= 1 + 1e-6


def test_the_schedule_learns_larger_steps_than_it_starts_with():
    first, later = (trained(SCHEDULE, SCHEDULE.configure("replay", {"outer_lr": 0.3}), n) for n in (1, 5))
    assert SCHEDULE.validate(later)["val2_loss"] < 0.6 * SCHEDULE.validate(first)["val2_loss"]


@pytest.mark.parametrize("name", ["best_constant", "best_cosine"])
def test_a_controls_height_lies_inside_its_grid(name):
    learner = trained(SCHEDULE, SCHEDULE.controls()[name], 1)
    assert 2 < learner.state.v[0, 0].exp() < 25 and learner.length == 1
    assert SCHEDULE.validate(learner)["val2_accuracy"] > 0.8


@pytest.mark.slow
def test_the_schedule_keeps_the_contract():
    check_task(SCHEDULE, "replay")
