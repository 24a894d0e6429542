"""A task made of modules is retrained with no code of its own, or by its own recipe or hook."""

import pytest
import torch
from torch import nn

from bisweep.tasks import NetworkTask, Pack, Retraining

RECIPE = Retraining("adam", lr=0.05, passes=4, batch_size=24)


def test_it_is_adam_from_the_start_with_the_learned_v(made, trained):
    task = made(network=lambda task: nn.Sequential(nn.Linear(16, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)))
    learner = trained(task, "bome", 2, rates=(0.1, 0.2), outer_lr=30.0)
    before, spent = learner.save(1), learner.meter.total
    retrained = task.retrained(learner, RECIPE)
    torch.testing.assert_close(learner.save(1), before)
    assert (learner.meter.total, retrained.meter.total, retrained.pack) == (spent, 4 * 24, learner.pack)

    torch.manual_seed(0)
    v, theta = task.modules()
    v.load_state_dict(learner.learned(1)["v"])
    optimizer = torch.optim.Adam(theta.parameters(), RECIPE.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for _ in range(4):
        optimizer.zero_grad()
        task.inner(v, theta, task.dataset("train", 0).tensors).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(retrained.learned(1)["theta"], dict(theta.state_dict()))
    inputs = task.dataset("test", 0).tensors[0]
    torch.testing.assert_close(task.predictor(retrained, 1).module(inputs), theta.eval()(inputs))


def test_a_configuration_gets_what_it_would_alone_beside_a_nan(made):
    task = made()
    pack, alone = (task.learner(Pack([RECIPE] * size)) for size in (2, 1))
    pack.set_v(torch.tensor([[torch.nan], [0.2]]).repeat(1, 24))
    alone.set_v(pack.state.v[1:])
    found, expected = (task.validate(task.retrained(x, RECIPE))["val2_loss"] for x in (pack, alone))
    torch.testing.assert_close(found, torch.cat([expected * torch.nan, expected]), equal_nan=True)


def test_the_default_recipes_differ_in_their_rate_alone(made, weighted, trained):
    class Short(NetworkTask):
        def network(self):
            return nn.Linear(16, 3).double()

        def split(self, name, seed):
            return weighted().dataset(name, seed).tensors[:2]

    assert {(x.optimizer, x.passes, x.batch_size) for x in made().retraining()} == {("adam", 200, 24)}
    assert len(Short().retraining()) == 5
    assert Short().retrained(trained(Short()), RECIPE).learned(0)["v"].shape == (24,)


@pytest.mark.parametrize("returns", [False, True])
def test_a_hook_replaces_the_training_and_runs_once(returns, made, trained):
    calls = []

    def retrain(task, v, theta, train, seed):
        calls.append((len(train), seed, theta.training, theta[0].weight.clone()))
        theta = nn.Linear(16, 3).double() if returns else theta
        theta(train.tensors[0])
        for parameter in theta.parameters():
            parameter.data.fill_(v.weights.mean())
        return theta if returns else None

    task = made(retrain=retrain)
    learner = trained(task, seed=3)
    retrained = task.retrained(learner, *task.retraining())
    assert task.validate(retrained)["val2_loss"].item() == pytest.approx(torch.tensor(3.0).log().item())
    assert task.test(retrained) and task.predictor(retrained, 0)
    assert (next(iter(retrained.learned(0)["theta"].values())) == learner.state.v.mean()).all()
    ((*given, start),) = calls
    assert given == [24, 3, True] and start.equal(learner.cache.networks.theta.module[0].weight)


def test_a_refit_that_ignores_theta_is_not_paid_for_twice(made):
    afresh = made(refit=lambda task, v, theta: nn.Linear(16, 3).double())
    assert [recipe.optimizer for recipe in afresh.retraining()] == ["task"]
    assert made(refit=lambda task, v, theta: theta).retraining() == made().retraining()
