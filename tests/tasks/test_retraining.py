"""θ trained afresh on a learned v."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from bisweep.methods import Problem
from bisweep.tasks import TASKS, BilevelLearner, ConvexTask, Pack, Retraining

DIGITS = TASKS["cleaning-digits"]()
(SOLVE,) = DIGITS.retraining()


@pytest.fixture(scope="module")
def learned():
    """Weights that have hardly moved, that have found the wrong labels, and that a wild step has spoilt."""
    rows = [DIGITS.configure("bome", {"outer_lr": rate}) for rate in (10.0, 1e3, 1e6)]
    learner = DIGITS.learner(Pack(rows, final=True))
    for _ in range(30):
        learner.advance()
    return learner


def exact_loss(v):
    """On validation 2, by torch's own L-BFGS on autograd in float64."""
    prepared = DIGITS.prepared(0)

    def losses(split):
        x = (split.features.double() - prepared.scale.mean) / prepared.scale.deviation
        return cross_entropy(x @ theta[:-1] + theta[-1], split.labels, reduction="none")

    def g():
        optimizer.zero_grad()
        value = (v * losses(prepared.splits.train)).mean() + DIGITS.ridge * theta.square().sum()
        value.backward()
        return value

    theta = torch.zeros(65, 10, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([theta], 1, 300, None, 1e-6, 0, 10, "strong_wolfe")
    optimizer.step(g)
    return losses(prepared.splits.validation2).mean().item()


def test_the_retrained_loss_is_that_of_an_exact_solve(learned):
    few = (torch.arange(1000) % torch.tensor([[300], [40]]) == 5).float()
    v = torch.cat([learned.state.v, few, torch.zeros(1, 1000)])
    learner = DIGITS.learner(Pack([SOLVE] * len(v)))
    learner.set_v(v)
    retrained = DIGITS.retrained(learner, SOLVE)
    assert DIGITS.validate(retrained)["val2_loss"].tolist() == pytest.approx(
        list(map(exact_loss, v)), rel=0.01
    )
    assert 5 < retrained.meter.total / 1000 < 30


def test_it_reads_v_alone_and_leaves_the_learner_as_it_was(learned):
    state, meter = learned.state, replace(learned.meter)
    retrained = DIGITS.retrained(learned, SOLVE)
    assert learned.state is state and learned.meter == meter and retrained.pack is learned.pack
    assert retrained.learned(1)["v"].equal(state.v[1]) and DIGITS.test(retrained).keys() == {
        "loss",
        "accuracy",
    }

    alone = DIGITS.learner(Pack([SOLVE]))
    assert (alone.state.v == 0.5).all()
    alone.set_v(state.v[1:2])
    found = DIGITS.validate(DIGITS.retrained(alone, SOLVE))["val2_loss"]
    assert found.item() == pytest.approx(DIGITS.validate(retrained)["val2_loss"][1].item(), rel=3e-3)


def test_a_v_that_is_not_finite_gives_nan_in_its_own_row():
    learner = DIGITS.learner(Pack([SOLVE] * 2))
    learner.set_v(torch.tensor([[torch.nan], [7.0]]).repeat(1, 1000))
    assert (learner.state.v[1] == 1).all()
    retrained = DIGITS.retrained(learner, SOLVE)
    assert retrained.diverged().tolist() == [True, False]
    assert all(score.isnan().tolist() == [True, False] for score in DIGITS.validate(retrained).values())


@pytest.mark.parametrize("recipe", [None, Retraining("adam", lr=0.3, passes=400)])
def test_any_bilevel_learner_retrains(recipe):
    curvatures = torch.logspace(-2, 1, 8, dtype=torch.float64)

    class Chase(ConvexTask):
        def learner(self, pack):
            problem = Problem.from_functions(
                outer=lambda v, theta: theta.sum(),
                inner=lambda v, theta: 1 + (curvatures * (theta - v).square()).sum(),
            )
            return BilevelLearner(pack, problem, curvatures * 0, curvatures * 0)

        def validate(self, learner):
            return {"val2_loss": learner.state.theta.sum(dim=1)}

    task = Chase()
    learner = task.learner(Pack([task.configure("bome")] * 2))
    learner.set_v(torch.tensor([[1.0], [-2.0]]).repeat(1, 8))
    retrained = task.retrained(learner, recipe or task.retraining()[0])
    torch.testing.assert_close(retrained.state.theta, learner.state.v, rtol=0.01, atol=0)


@pytest.mark.parametrize("name", ["toy-coreset", "toy-minimax", "quadratic", "continual-pmnist"])
def test_some_tasks_have_nothing_to_retrain(name):
    assert not TASKS[name]().retraining()
