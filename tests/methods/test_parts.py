"""Penalties, constraints, starts and rates: each is honoured or refused, and never passed over."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from bisweep.methods import (
    L1,
    METHODS,
    Ball,
    Box,
    DescendingMethod,
    GroupLasso,
    ObjectiveError,
    Problem,
    Simplex,
    UsageError,
    solve,
)
from bisweep.tasks import BilevelLearner, Pack
from bisweep.tasks.contract import check_method


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


A, B, ONES, ZEROS = tensor([0.3, 2.0]), tensor([1.0, 1.5]), tensor([1, 1]), tensor([0, 0])
BUILT_IN = sorted(name for name, kind in METHODS.items() if kind.__module__.startswith("bisweep."))


def f(v, theta):
    return (theta - B).square().sum() / 2


def g(v, theta):
    return (theta - A).square().sum() / 2


def hypergradient(name, problem, v=ONES, theta=ZEROS, **settings):
    settings = {"inner_lr": 0.5, "inner_steps": 60, "solver_steps": 60, "outer_lr": 1.0} | settings
    method = METHODS[name].create({key: settings[key] for key in settings.keys() & METHODS[name].specs()})
    return v - solve(method, problem, v, theta, 1).v


@pytest.mark.parametrize("inner_momentum", [0.0, 0.3])
@pytest.mark.parametrize("name", ["itd", "aid_fp", "aid_cg", "replay"])
def test_the_lassos_hypergradient_is_zero_off_the_support(name, inner_momentum):
    problem = Problem.from_functions(
        f,
        g,
        penalty=lambda v, theta: (v * theta.abs()).sum(),
        prox=lambda v, theta, step: theta.sign() * (theta.abs() - step * v).relu(),
    )
    torch.testing.assert_close(hypergradient(name, problem, inner_momentum=inner_momentum), tensor([0, 0.5]))


X = torch.randn(12, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
PROXES = {
    "groups": {"penalty": GroupLasso(lambda v: v[:3].exp() * tensor([0.1, 9, 0.2]), [0, 0, 1, 1, 2, 0])},
    "box": {"prox": Box(-0.2, 0.6)},
    "simplex": {"prox": Simplex()},
    "ball": {"prox": Ball(0.5)},
    "a box that moves": {"prox": lambda v, theta, step: theta.minimum(v + 0.3)},
}


@pytest.mark.parametrize("name", ["itd", "aid_fp", "aid_cg"])
@pytest.mark.parametrize("kind", PROXES)
def test_the_hypergradient_through_a_prox_is_the_slope_of_the_solution(kind, name):
    def inner(v, theta):
        return (X @ (theta - v) - X[:, :3].sum(1)).square().mean() / 2 + theta @ theta / 2

    problem = Problem.from_functions(lambda v, theta: (theta - X[0]).square().sum(), inner, **PROXES[kind])
    v, e, settings = X[1] / 10, X[2], {"inner_lr": 0.3, "inner_steps": 70}
    ahead, behind = (
        solve(METHODS["aid_fp"](**settings), problem, v + h * e, 0 * v, 1).theta - X[0] for h in (1e-6, -1e-6)
    )
    slope = (ahead @ ahead - behind @ behind) / 2e-6
    assert hypergradient(name, problem, v, 0 * v, **settings) @ e == pytest.approx(float(slope), abs=1e-6)


@pytest.mark.parametrize(
    ("feasible", "x", "nearest"),
    [
        (Box(0, 1), [-1, 0.5, 2], [0, 0.5, 1]),
        (Simplex(), [[0.5, -3, 1], [0, 0, 0]], [[0.25, 0, 0.75], [1 / 3] * 3]),
        (Box(0, tensor([1, 2])), [-1, 3], [0, 2]),
        (Simplex(2), [5, 1], [2, 0]),
        (Ball(5), [[6, 8], [0, 0], [1, 2]], [[3, 4], [0, 0], [1, 2]]),
    ],
)
def test_the_sets_give_their_nearest_point(feasible, x, nearest):
    torch.testing.assert_close(feasible(tensor(x)), tensor(nearest))


@pytest.mark.parametrize(
    "make", [lambda: Box(1, 0), lambda: Ball(0), lambda: Simplex(-1), lambda: GroupLasso(1.0, [[0, 1]])]
)
def test_an_empty_set_or_malformed_groups_are_refused(make):
    with pytest.raises(UsageError):
        make()


@pytest.mark.parametrize("name", ["itd", "replay"])
def test_maml_finds_the_start_from_which_one_step_is_best(name):
    problem = Problem.from_functions(
        lambda v, theta: (theta - 1).square().sum(),
        lambda v, theta: (theta - 3).square().sum(),
        start=lambda v: v,
    )
    method = METHODS[name](inner_lr=0.1, outer_lr=1.0, inner_steps=1, schedule="cosine")
    assert solve(method, problem, torch.zeros(1), torch.zeros(1), 20).v == pytest.approx(0.5, abs=1e-3)


#: The least of (v − 3)² + (θ − 2)², where θ is as near 5 as θ ≤ v − 1 allows, is at v = 3.
CONSTRAINED = Problem.from_functions(
    lambda v, theta: (v - 3).square().sum() + (theta - 2).square().sum(),
    lambda v, theta: (theta - 5).square().sum(),
    Box(0, 8),
    prox=Box(0, 8),
    constraints=lambda v, theta: [theta - v + 1, -theta],
)


@pytest.mark.parametrize(
    ("name", "settings", "steps"),
    [
        (
            "gaffa",
            {"inner_lr": 0.1, "outer_lr": 0.1, "multiplier": 1.0, "dual_gamma": 1.0, "gamma": 2.0},
            600,
        ),
        ("blocc", {"inner_lr": 0.3, "outer_lr": 0.03, "dual_lr": 1.0, "multiplier": 3.0}, 100),
    ],
)
def test_a_constraint_that_couples_v_and_theta_is_met(name, settings, steps):
    result = solve(METHODS[name](**settings), CONSTRAINED, tensor([1]), tensor([1]), steps)
    assert (result.v, result.theta) == pytest.approx((3, 2), abs=0.01)
    assert result.log["violation"] < 0.01


@pytest.mark.parametrize("nothing", [[], torch.zeros(0)])
def test_an_empty_list_of_constraints_changes_nothing(nothing):
    problems = (
        Problem.from_functions(f, g),
        Problem.from_functions(f, g, constraints=lambda v, theta: nothing),
    )
    assert torch.equal(*(solve(METHODS["gaffa"](), problem, ONES, ZEROS, 3).theta for problem in problems))


PARTS = {
    "penalty": ({"penalty": L1(torch.exp)}, "aid_cg aid_fp itd meha replay"),
    "set": ({"prox": Box(0, 1)}, "aid_cg aid_fp blocc gaffa itd meha replay vpbgd"),
    "prox of v": ({"prox": L1(torch.exp)}, "aid_cg aid_fp itd replay"),
    "constraints": ({"constraints": lambda v, theta: theta - v}, "blocc gaffa"),
    "start": ({"start": lambda v: v}, "itd replay"),
    "rates": ({"rates": lambda v, k: v[k % 2].exp()}, "itd replay"),
}


def short(name, **settings):
    return METHODS[name](**settings, **{key: 2 for key in METHODS[name].specs() if key.endswith("_steps")})


@pytest.mark.parametrize("kind", PARTS)
def test_a_method_runs_or_is_refused_with_the_names_of_those_that_can(kind, monkeypatch):
    monkeypatch.setattr("bisweep.methods.core.support._at_defaults", lambda: {x: short(x) for x in BUILT_IN})
    (parts, able), calls = PARTS[kind], []
    problem = Problem.from_functions(f, lambda *at: calls.append(1) or g(*at), **parts)
    for name in sorted({"bome", "aid_cg", "meha", "gaffa", "itd"} - set(able.split())):
        with pytest.raises(UsageError, match=f"{name} cannot run.*methods can: {able.replace(' ', ', ')}$"):
            solve(short(name), problem, ONES, ZEROS, 1)
    assert not calls
    for name in able.split():
        assert not solve(short(name), problem, ONES, ZEROS, 2).diverged


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("penalty", {"inner_optimizer": "adam"}, "`prox` under inner_optimizer=adam"),
        ("start", {"truncate": 1}, "`start` with `truncate`"),
    ],
)
def test_a_setting_that_would_spoil_a_part_is_refused(kind, settings, reason):
    with pytest.raises(UsageError, match=reason):
        solve(short("itd", **settings), Problem.from_functions(f, g, **PARTS[kind][0]), ONES, ZEROS, 1)


@dataclass(frozen=True)
class Variant(METHODS["itd"]):
    def step(self, problem, state):
        return super().step(problem, state)


@dataclass(frozen=True)
class Rewritten(METHODS["itd"]):
    def step(self, problem, state):
        theta = self.descend(problem.inner, state.v, state.theta)
        return self.move_v(problem, state.update(theta=theta), problem.outer.at(state.v, theta).grad_v)


def test_a_users_method_is_judged_by_its_own_step(capsys):
    problem = Problem.from_functions(f, g, start=lambda v: v)
    assert torch.equal(*(solve(kind(), problem, ONES, ZEROS, 1).v for kind in (Variant, METHODS["itd"])))
    with pytest.raises(UsageError, match=r"Rewritten cannot run.*`start`.*itd, replay"):
        solve(Rewritten(), problem, ONES, ZEROS, 1)
    with pytest.raises(UsageError, match="`start`"):
        BilevelLearner(Pack([Rewritten()]), problem, ONES, ZEROS).advance()
    with pytest.warns(UserWarning, match="Variant does not use `constraints`, so"):
        check_method(Variant, {"inner_steps": 2})


def test_check_method_holds_a_method_to_its_rules_on_the_parts_that_it_uses():
    class Mixing(DescendingMethod):
        def step(self, problem, state):
            theta = problem.start(state.v).mean(0).expand_as(state.theta) if problem.start else state.theta
            g = problem.inner.at(state.v, self.descend(problem.inner, state.v, theta))
            return self.move_v(problem, state, g.grad_v)

    with pytest.raises(AssertionError, match=r"Mixing must give each row.*alone.*`start`"):
        check_method(Mixing, {"inner_steps": 1})


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize("kind", PARTS)
def test_a_pack_gives_each_configuration_what_it_gets_alone(kind, branches):
    def inner(v, theta):
        return g(v, theta) + (v @ theta if not branches or v[0] > -99 else 0)

    parts, able = PARTS[kind]
    problem = Problem.from_functions(f, inner, Ball(2), **parts)
    configs = [short(able.split()[0], inner_lr=rate, outer_lr=2 * rate) for rate in (0.1, 0.2, 0.3)]
    learner = BilevelLearner(Pack(configs), problem, ONES, ZEROS)
    for _ in range(3):
        learner.advance()
    alone = torch.stack([solve(config, problem, ONES, ZEROS, 3).v for config in configs])
    torch.testing.assert_close(learner.state.v, alone)


@pytest.mark.parametrize(
    ("name", "parts", "message"),
    [
        ("itd", {"prox": lambda v, theta, step: theta[:1]}, r"prox.*must keep theta's shape \(2,\)"),
        ("itd", {"prox": lambda v, theta, step: theta.detach()}, "prox.*does not depend on theta"),
        ("itd", {"prox": lambda v, theta, step: theta / (1 + v[0].item())}, "`prox`.*no derivative"),
        ("itd", {"start": lambda v: v.detach()}, "`start` depends on v, but has no derivative"),
        ("itd", {"start": lambda v: v.sum()}, r"start.*must keep theta's shape \(2,\)"),
        ("itd", {"rates": lambda v, k: v[k]}, "rates.*IndexError"),
        ("itd", {"rates": lambda v, k: v}, "rates.*must return a scalar"),
        ("gaffa", {"constraints": lambda v, theta: 0.0}, "constraints.*must return a tensor"),
        ("meha", {"penalty": lambda v, theta: theta.abs().sum()}, "needs its `prox`"),
    ],
)
def test_a_bad_part_is_named_with_its_cause(name, parts, message):
    with pytest.raises(ObjectiveError, match=message):
        solve(METHODS[name](), Problem.from_functions(f, g, **parts), ONES, ZEROS, 1)


KINKED = [
    lambda v, theta: (v * theta.abs()).sum(),
    lambda v, theta: ((v - 1) * theta).abs().sum(),
    lambda v, theta: theta.norm(1),
    lambda v, theta: torch.linalg.norm(theta[:1], ord=1),
    lambda v, theta: nn.functional.l1_loss(theta, ZEROS),
    lambda v, theta: theta.diff().abs().sum(),
]
SMOOTH_ENOUGH = [
    lambda v, theta: (v.abs() * theta.square()).sum(),
    lambda v, theta: theta.abs().square().sum(),
    lambda v, theta: (X[:, :2] @ theta - 1).abs().mean(),
    lambda v, theta: (X[:, :2] @ theta).relu().mean() + (X[:, :2] @ theta).abs().mean(),
    lambda v, theta: (theta - v).abs().square().sum(),
    lambda v, theta: theta.norm(),
]


@pytest.mark.parametrize(
    ("name", "term"),
    [*(("aid_cg", term) for term in KINKED), *((x, KINKED[0]) for x in ("itd", "soba", "sama"))],
)
def test_an_absolute_value_of_theta_in_g_is_refused_with_what_to_write(name, term, monkeypatch):
    monkeypatch.setattr("bisweep.methods.core.support._at_defaults", lambda: {"meha": METHODS["meha"]()})
    problem = Problem.from_functions(f, lambda *at: g(*at) + term(*at))
    with pytest.raises(UsageError, match=f"{name} cannot run.*`penalty` with its `prox`.*meha"):
        solve(short(name), problem, ONES, B, 1)
    assert not solve(short("f2sa"), problem, ONES, B, 1).diverged


@pytest.mark.parametrize("term", SMOOTH_ENOUGH)
def test_other_absolute_values_and_relus_run(term):
    problem = Problem.from_functions(f, lambda *at: g(*at) + term(*at))
    assert not solve(short("aid_cg"), problem, ONES, B, 1).diverged
