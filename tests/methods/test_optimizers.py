"""Optimisers and schedules, against `torch.optim` and autograd."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

from bisweep.methods import METHODS, DescendingMethod, Method, Problem, Sizes, UsageError, inherited, solve
from bisweep.tasks import TASKS, Pack
from bisweep.tasks.contract import check_method
from bisweep.tasks.contract.quadratic import Quadratic

V0, THETA0 = torch.tensor([0.5, -1.0]).double(), torch.tensor([2.0, 0.3, 0.0]).double()
QUADRATIC = Quadratic()
SHORT = {"inner_steps": 2, "solver_steps": 2, "batch_size": 16, "period": 3}


def f(v, theta):
    return (theta - 1).square().sum() + (v * theta[:2]).sum()


def g(v, theta):
    # The last entry of θ has a gradient of exactly 0, as a dead unit's weights do.
    return (v.exp() * theta[:2].square()).sum() + (theta[0] * theta[1] - v[0]).sin()


PROBLEM = Problem.from_functions(f, g)


def short(name, **settings):
    return METHODS[name](**{key: SHORT[key] for key in SHORT.keys() & METHODS[name].specs()} | settings)


def run(method, steps=4, **options):
    return solve(method, QUADRATIC.problem, QUADRATIC.v0, QUADRATIC.theta0, steps, **options)


@dataclass(frozen=True)
class Alternating(DescendingMethod):
    def step(self, problem, state):
        theta = self.descend(problem.inner, state.v, state.theta)
        return self.move_v(problem, state.update(theta=theta), problem.outer.at(state.v, theta).grad_v)


@dataclass(frozen=True)
class ByHand(Method):
    def step(self, problem, state):
        theta = state.theta - self.inner_lr * problem.inner.at(state.v, state.theta).grad_theta
        v = state.v - self.outer_lr * problem.outer.at(state.v, theta).grad_v
        return state.update(v=v, theta=theta)


def by_torch(kind, steps, inner_steps, cosine):
    v, theta = V0.clone().requires_grad_(), THETA0.clone().requires_grad_()
    outer, inner = kind([v], lr=0.2), kind([theta], lr=0.1)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(x, steps) for x in (outer, inner) if cosine]
    for _ in range(steps):
        for _ in range(inner_steps):
            (theta.grad,) = torch.autograd.grad(g(v, theta), theta)
            inner.step()
        (v.grad,) = torch.autograd.grad(f(v, theta), v)
        outer.step()
        for schedule in schedules:
            schedule.step()
    return v.detach(), theta.detach()


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_adam_is_torchs_and_ignores_momentum(schedule):
    adam = {"outer_optimizer": "adam", "inner_optimizer": "adam", "schedule": schedule}
    method = Alternating(0.1, 0.2, 0.9, inner_steps=3, inner_momentum=0.5, **adam)
    result = solve(method, PROBLEM, V0, THETA0, 6)
    expected = by_torch(torch.optim.Adam, 6, 3, schedule == "cosine")
    torch.testing.assert_close((result.v, result.theta), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1.0, 1e30])
def test_a_normalised_step_has_the_length_of_the_step_size(scale):
    problem = Problem.from_functions(lambda v, theta: scale * f(v, theta), g)
    method = Alternating(outer_lr=0.25, momentum=0.5, outer_optimizer="normalized")
    first = solve(method, problem, V0.float(), THETA0.float(), 1)
    second = solve(method, problem, steps=1, resume=first)
    velocity = 0.5 * first.theta[:2] + second.theta[:2]
    torch.testing.assert_close(first.v - second.v, 0.25 * bool(scale) * velocity / velocity.norm())


@pytest.mark.parametrize("truncate", [0, 1, 3, 9])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_itd_is_the_derivative_of_the_descent(optimizer, truncate):
    v, theta, mean, square, count = V0, THETA0[:2], torch.zeros(2).double(), torch.zeros(2).double(), 0
    for _ in range(2):
        v = v.detach().requires_grad_()
        for left in range(5, 0, -1):
            if left in (5, truncate):
                theta, mean, square = theta.detach().requires_grad_(), mean.detach(), square.detach()
            (slope,) = torch.autograd.grad(g(v, theta), theta, create_graph=True)
            if optimizer == "sgd":
                mean = slope + 0.5 * (left < 5) * mean
                theta = theta - 0.1 * mean
            else:
                mean, square, count = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2, count + 1
                theta = theta - 0.1 * mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)).sqrt() + 1e-8)
        v = v - torch.autograd.grad(f(v, theta), v)[0]

    method = METHODS["itd"](
        0.1, 1.0, inner_steps=5, inner_momentum=0.5, inner_optimizer=optimizer, truncate=truncate
    )
    torch.testing.assert_close(solve(method, PROBLEM, V0, THETA0, 2).v, v.detach(), atol=1e-10, rtol=0)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_keeps_the_contract_under_adam(name):
    check_method(METHODS[name], short(name, inner_optimizer="adam", outer_optimizer="adam").values())


@pytest.mark.parametrize("name", METHODS)
def test_every_method_heeds_each_setting_and_resumes_under_it(name, recwarn):
    plain = short(name, inner_optimizer="sgd", outer_optimizer="sgd")
    ends = [run(plain)]
    for change in (
        {"inner_optimizer": "adam"},
        {"outer_optimizer": "adam"},
        {"outer_optimizer": "normalized"},
        {"schedule": "cosine"},
    ):
        method = replace(plain, **change)
        whole = run(method)
        halves = solve(method, QUADRATIC.problem, steps=2, resume=run(method, 2, total_steps=4))
        assert torch.equal(halves.v, whole.v) and torch.equal(halves.theta, whole.theta)
        assert halves.oracle_calls == whole.oracle_calls == ends[0].oracle_calls
        variable = "v" if "outer_optimizer" in change else "theta"
        assert not whole.diverged
        assert not any(torch.equal(getattr(whole, variable), getattr(end, variable)) for end in ends)
        ends.append(whole)
    assert not recwarn


@pytest.mark.parametrize(
    ("setting", "route"), [("inner_optimizer", "move_theta"), ("outer_optimizer", "move_v")]
)
def test_a_method_that_moves_by_hand_refuses_adam(setting, route):
    with pytest.raises(UsageError, match=f"ByHand cannot honour {setting}=adam.*{route}"):
        solve(ByHand(**{setting: "adam"}), PROBLEM, V0, THETA0, 1)


def test_a_sweep_is_refused_before_any_work_if_one_of_its_optimisers_would_be(monkeypatch, tmp_path):
    from bisweep.orchestrator import sweep

    monkeypatch.setitem(METHODS, "by_hand", ByHand)
    settings = {"inner_optimizer": ["sgd", "adam"]}
    with pytest.raises(UsageError, match="cannot honour inner_optimizer=adam"):
        sweep("toy-minimax", methods=["by_hand"], space="auto", settings=settings, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_auto_searches_an_optimiser_only_when_asked():
    from bisweep.orchestrator.model.options import Options
    from bisweep.orchestrator.planning.plan import make_plan

    asked = {"outer_optimizer": ("sgd", "adam"), "schedule": ("constant", "cosine"), "decay_scale": (0, 1)}
    plain, wider = (
        make_plan("quadratic", Options(methods=["soba"], space="auto", settings=settings)).spaces["soba"].axes
        for settings in ({}, asked)
    )
    assert {name: wider[name].values for name in wider.keys() - plain.keys()} == asked


def test_a_schedule_reaches_a_method_that_moves_by_hand_and_says_how():
    with pytest.warns(UserWarning, match="only through inner_lr, outer_lr"):
        result = solve(ByHand(0.1, 0.2, schedule="cosine"), PROBLEM, V0, THETA0, 5)
    torch.testing.assert_close((result.v, result.theta), by_torch(torch.optim.SGD, 5, 1, cosine=True))


def test_a_method_that_redeclares_and_reads_an_optimiser_still_gets_it():
    @dataclass(frozen=True)
    class Reading(Alternating):
        outer_optimizer: str = inherited(Method, "outer_optimizer", "adam")

        def step(self, problem, state):
            return super().step(problem, state) if self.outer_optimizer else state

    assert torch.equal(run(Reading()).v, run(Alternating(outer_optimizer="adam")).v)


def test_a_step_that_fails_leaves_no_moments_behind():
    class Failing(Alternating):
        def step(self, problem, state):
            super().step(problem, state)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(Failing(inner_optimizer="adam"))
    with pytest.raises(UsageError, match="call advance, not step"):
        Alternating(inner_optimizer="adam").move_theta(THETA0[None], THETA0[None])


def test_a_schedule_leaves_the_linear_solver_alone():
    method = METHODS["aid_fp"](inner_lr=0.5, outer_lr=0.3, solver_steps=40, schedule="cosine")
    torch.testing.assert_close(run(method, 80).v, QUADRATIC.best_v, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["soba", "ttsa", "mrbo", "sustain", "fsla"])
def test_decay_scale_scales_the_exponents(name):
    # With f = ‖v‖² + ‖θ‖² and g = ‖θ‖², each step multiplies v by 1 − 2b·k^(−power · scale).
    problem = Problem.from_functions(lambda v, theta: v @ v + theta @ theta, lambda v, theta: theta @ theta)
    power = {"soba": 1 / 2, "fsla": 1 / 2, "ttsa": 3 / 5}.get(name, 1 / 3)
    for scale in (0.0, 0.5, 1.0):
        result = solve(METHODS[name](outer_lr=0.1, decay_scale=scale), problem, V0, THETA0, 3)
        torch.testing.assert_close(
            result.v, V0 * math.prod(1 - 0.2 * k ** (-power * scale) for k in (1, 2, 3))
        )


def test_a_learner_passes_its_progress_to_the_schedule():
    task = TASKS["toy-minimax"]()
    scheduled = task.learner(Pack([task.configure("bome", {"schedule": "cosine"})]))
    halved = task.learner(
        Pack([task.configure("bome", dict.fromkeys(("inner_lr", "outer_lr", "theta_lr"), 0.025))])
    )
    scheduled.progress = 0.5
    scheduled.advance()
    halved.advance()
    torch.testing.assert_close(
        (scheduled.state.v, scheduled.state.theta), (halved.state.v, halved.state.theta)
    )


def test_a_method_states_its_footprint():
    sizes = Sizes(inner_rows=1000, outer_rows=100, v=7, theta=50)
    assert METHODS["itd"](inner_steps=20).footprint(sizes).points == 20
    assert METHODS["itd"](inner_steps=20, truncate=3).footprint(sizes).points == 3
    assert [METHODS[name]().footprint(sizes).rows for name in ("bome", "soba", "srba")] == [1000, 64, 1000]
    assert METHODS["saba"](batch_size=100).footprint(sizes).numbers == 11 * 107 + 2 * 57
