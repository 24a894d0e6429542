"""Our methods keep the contract, and the contract catches methods that break it."""

from dataclasses import dataclass

import pytest
import torch

from bisweep.methods import METHODS, Method
from bisweep.tasks.contract import check_method

SHORT = {"inner_steps": 2, "solver_steps": 2, "period": 3, "ramp_steps": 3}


@pytest.mark.parametrize("name", METHODS)
def test_our_methods_keep_the_contract(name):
    check_method(METHODS[name], {key: value for key, value in SHORT.items() if key in METHODS[name].specs()})


@pytest.mark.parametrize(
    ("name", "settings"),
    [("bome", {"barrier": "gap"}), ("bome", {"barrier": "norm"}), ("penalty", {"coefficient": 3})],
)
def test_other_branches_keep_the_contract(name, settings):
    check_method(METHODS[name], {"inner_steps": 2, **settings})


def remembers_outside_the_state(method, state, direction):
    vars(method)["calls"] = vars(method).get("calls", 0) + 1
    return method.calls * direction


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (lambda method, state, d: d if method.outer_lr > 0 else -d, "take a step on a pack"),
        (lambda method, state, d: d + state.theta.add_(0.1).sum(1, keepdim=True), "no tensor in place"),
        (lambda method, state, d: d[None], "take a step|keep shapes"),
        (lambda method, state, d: 0 * d, "v stood still"),
        (lambda method, state, d: d / 0, "it diverged"),
        (lambda method, state, d: d + torch.randn_like(d), "randomness from the seed"),
        (lambda method, state, d: d / d.norm(), "what it would get alone"),
        (remembers_outside_the_state, "go on from saved rows"),
        (lambda method, state, d: d + 0 * d.sum(), "keep a NaN in its own row"),
        (lambda method, state, d: d if d.isnan().any() else d + 0, "read no number back"),
        (lambda method, state, d: d + torch.zeros(d.shape), "stay on the state's device"),
    ],
)
def test_a_broken_method_is_told_the_rule(spoil, rule):
    class Broken(Method):
        def step(self, problem, state):
            direction = problem.inner.at(state.v, state.theta).grad_v
            return self.move_v(problem, state, spoil(self, state, direction))

    with pytest.raises(AssertionError, match=f"Broken must .*({rule})"):
        check_method(Broken)


def test_a_method_that_skips_the_projection_is_told():
    @dataclass(frozen=True)
    class Unprojected(Method):
        def step(self, problem, state):
            return state.update(v=state.v - self.outer_lr)

    with pytest.raises(AssertionError, match="must project v"):
        check_method(Unprojected)


def test_a_missing_decorator_is_pointed_out():
    class Undecorated(METHODS["bome"]):
        extra: float = 1.0

    with pytest.raises(AssertionError, match="lacks @dataclass"):
        check_method(Undecorated)


def test_two_generators_in_one_step_are_pointed_out():
    class Repeating(Method):
        def step(self, problem, state):
            a, b = (problem.inner.sample(8, state.generator()).at(state.v, state.theta) for _ in range(2))
            return self.move_v(problem, state, a.grad_v + b.grad_v)

    with pytest.raises(AssertionError, match=r"must call state.generator\(\) once a step.*same batches"):
        check_method(Repeating)
