"""The optional parts of a problem, as members of a user's `ModuleTask`."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bisweep.methods import L1, METHODS, ObjectiveError, Problem, solve
from bisweep.tasks import TASKS, ModuleTask, Pack

X = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
Y = X @ torch.tensor([1.0, 0.05, -2.0]) + 0.5
LASSO = L1(lambda v: v["weight"].exp())


@dataclass(frozen=True)
class Regression(ModuleTask):
    def modules(self):
        v, theta = nn.ParameterDict({"weight": -torch.ones(1, 3), "bias": -torch.ones(1)}), nn.Linear(3, 1)
        nn.init.ones_(theta.weight), nn.init.ones_(theta.bias)
        return v, theta

    def dataset(self, split, seed):
        return TensorDataset(X, Y + (split != "train"))

    def inner(self, v, theta, batch):
        return (theta(batch[0])[:, 0] - batch[1]).square().mean()

    outer = inner


class Lasso(Regression):
    def penalty(self, v, theta):
        return LASSO(v, theta.weight)

    def prox(self, v, theta, step):
        return {"weight": LASSO.prox(v, theta.weight, step)}


class InPlace(Lasso):
    def prox(self, v, theta, step):
        theta.weight.copy_(theta.weight.sign() * (theta.weight.abs() - step * v["weight"].exp()).relu())


class Constrained(Regression):
    def constraints(self, v, theta):
        return theta.weight - v["weight"]


class Run(Regression):
    def start(self, v):
        return v

    def rates(self, v, k):
        return v["weight"][0, k].exp()


def flat_lasso(v, theta, step):
    return torch.cat([L1(torch.exp).prox(v[1:], theta[:3], step), theta[3:]])


#: The same parts for flat vectors, in which v has its bias first.
FLAT = {
    Lasso: {"penalty": lambda v, theta: v[1:].exp() @ theta[:3].abs(), "prox": flat_lasso},
    Constrained: {"constraints": lambda v, theta: theta[:3] - v[1:]},
    Run: {"start": lambda v: v.roll(-1), "rates": lambda v, k: v[1 + k].exp()},
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Lasso, "aid_cg"),
        (Lasso, "meha"),
        (InPlace, "itd"),
        (Constrained, "gaffa"),
        (Run, "itd"),
        (Run, "replay"),
    ],
)
def test_a_pack_of_modules_equals_solve_on_flat_functions(kind, name):
    steps = {"inner_steps": 3} if "inner_steps" in METHODS[name].specs() else {}
    configs = [METHODS[name](inner_lr=rate, outer_lr=rate, **steps) for rate in (0.1, 0.2)]
    learner = kind().learner(Pack(configs))
    for _ in range(3):
        learner.advance()
    problem = Problem.from_functions(
        lambda v, theta: (X @ theta[:3] + theta[3] - Y - 1).square().mean(),
        lambda v, theta: (X @ theta[:3] + theta[3] - Y).square().mean(),
        **FLAT[Lasso if kind is InPlace else kind],
    )
    alone = [solve(config, problem, -torch.ones(4), torch.ones(4), 3) for config in configs]
    torch.testing.assert_close(learner.state.v, torch.stack([result.v for result in alone]))
    torch.testing.assert_close(learner.state.theta, torch.stack([result.theta for result in alone]))
    assert (learner.state.v[:, 1] != -1).all()


def test_the_scores_include_the_violation():
    task = Constrained()
    learner = task.learner(Pack([task.configure("gaffa")]))
    assert task.validate(learner)["val2_violation"] == task.test(learner)["violation"] == 2


def test_the_preflight_refuses_the_methods_that_would_ignore_a_part():
    task = Constrained()
    refused = task.preflight({name: task.configure(name) for name in ("itd", "gaffa")}).refused
    assert list(refused) == ["itd"] and "`constraints`. These methods can: blocc, gaffa" in refused["itd"]


def test_the_preflight_refuses_the_methods_that_an_absolute_value_would_mislead():
    class Kinked(Regression):
        def inner(self, v, theta, batch):
            size = sum(x.abs().sum() for x in theta.parameters())
            return super().inner(v, theta, batch) + v["bias"].exp().sum() * size

    refused = Kinked().preflight({name: Kinked.configure(name) for name in ("soba", "bome")}).refused
    assert list(refused) == ["soba"] and "`prox`" in refused["soba"]


def test_a_prox_that_hides_from_autograd_is_refused():
    class Hidden(Regression):
        @torch.no_grad()
        def prox(self, v, theta, step):
            theta.weight.clamp_(0, 0.5)

    with pytest.raises(ObjectiveError, match=r"prox.*must be differentiable"):
        Hidden().learner(Pack([Hidden.configure("itd")])).advance()


def test_a_setting_with_a_parts_name_is_no_part():
    @dataclass(frozen=True)
    class Named(Regression):
        penalty: float = 0.1

    assert Named().learner(Pack([Named.configure("bome")])).unmetered.parts() == []


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "method"), [(Lasso, "aid_cg"), (Constrained, "gaffa"), (Run, "itd")])
def test_a_comparison_leaves_out_the_methods_that_would_ignore_a_part(kind, method, monkeypatch, tmp_path):
    from bisweep.orchestrator import compare

    # A fourth inner step would have no rate.
    mine = type("Mine", (kind,), {"name": "mine", "shared_defaults": {"inner_lr": 0.1, "inner_steps": 3}})
    monkeypatch.setitem(TASKS, "mine", mine)
    options = {"cost": 200, "trials": 4, "searches": 1, "seeds": 1, "controls": False, "executor": "local"}
    (found,) = compare("mine", methods=["bome", method], out=tmp_path, **options)["tasks"].values()
    assert list(found["winners"]) == [method] and found["winners"][method]["test"]["loss"]["mean"] > 0
    assert {trial["status"] for trial in found["trials"]} <= {"finished", "diverged"}
