"""`replay`, against autograd through the unrolled run."""

import weakref

import pytest
import torch

from bisweep.methods import METHODS, Problem, State, solve

DATA = torch.randn(40, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
V0, THETA0 = DATA[0] / 3, DATA[1, :3]
PARTS = {"start": lambda v: v[1:].sin(), "rates": lambda v, k: (v[k % 4] / 2).exp()}


def f(v, theta):
    return (DATA[:9, :3] @ theta - 1).square().mean() + v[0] * theta[0]


def g(v, theta, rows):
    return ((DATA[rows, :3] @ theta).tanh() - DATA[rows, 3]).square().mean() + v[
        1:
    ].exp() @ theta.square() / 9


@pytest.mark.parametrize("steps", [1, 9, 23])
@pytest.mark.parametrize("parts", [{}, PARTS], ids=["plain", "start and rates"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_it_is_the_derivative_of_the_whole_run(optimizer, parts, steps):
    drawn = []
    problem = Problem.from_functions(f, lambda *at: drawn.append(at[2]) or g(*at), inner_rows=40, **parts)
    method = METHODS["replay"](
        0.1, 1.0, batch_size=5, inner_steps=steps, inner_momentum=0.5, inner_optimizer=optimizer
    )
    first = solve(method, problem, V0, THETA0, 1)
    drawn.clear()
    second = solve(method, problem, steps=1, resume=first)

    v = first.v.clone().requires_grad_()
    theta, mean, square = parts["start"](v) if parts else THETA0.clone().requires_grad_(), 0, 0
    for k, rows in enumerate(drawn[:steps]):
        (slope,) = torch.autograd.grad(g(v, theta, rows), theta, create_graph=True)
        if optimizer == "sgd":
            direction = mean = slope + 0.5 * mean
        else:
            mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
            direction = mean / (1 - 0.9 ** (k + 1)) / (square / (1 - 0.999 ** (k + 1)) + 1e-8).sqrt()
        theta = theta - 0.1 * (parts["rates"](v, k) if parts else 1) * direction
    expected = v - torch.autograd.grad(f(v, theta), v)[0], theta
    torch.testing.assert_close((second.v, second.theta), expected, atol=1e-12, rtol=0)


def test_the_way_back_meets_the_same_dropout():
    def dropped(v, theta):
        return g(v, torch.dropout(theta, 0.3, train=True), slice(None))

    def reached(v):
        torch.manual_seed(0)
        return solve(
            METHODS["replay"](0.1, 1.0, inner_steps=10), Problem.from_functions(f, dropped), v, THETA0, 1
        )

    ahead, behind = (f(v, reached(v).theta) for v in (V0 + 1e-6 * DATA[2], V0 - 1e-6 * DATA[2]))
    assert (V0 - reached(V0).v) @ DATA[2] == pytest.approx(float(ahead - behind) / 2e-6, abs=1e-8)


def test_the_points_that_are_alive_grow_as_the_root_of_the_steps():
    alive, most = weakref.WeakSet(), []

    def counted(v, theta, rows):
        alive.add(rows)
        most.append(len(alive))
        return g(v, theta, rows)

    solve(
        METHODS["replay"](inner_steps=144, batch_size=5),
        Problem.from_functions(f, counted, inner_rows=40),
        V0,
        THETA0,
        1,
    )
    assert 12 <= max(most) <= 14


@pytest.mark.parametrize(("frequency", "low", "high"), [(0, 1, 1), (1, 0.95, 1), (1000, -0.6, 0.2)])
def test_smoothness_tells_a_smooth_training_from_an_erratic_one(frequency, low, high):
    problem = Problem.from_functions(f, lambda v, theta: (theta - (frequency * v).sin()).square().sum())
    v = torch.zeros(1, 300)
    state = State(v, v, memory={"theta0": v})
    assert low <= METHODS["replay"](inner_steps=3).final_scores(problem, state)["smoothness"] <= high + 1e-6
