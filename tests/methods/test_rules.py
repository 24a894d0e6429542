"""Update rules against arithmetic done by hand, on f = ½(θ − 1)² + ½v² and g = θ² − 3vθ. So H = 2, J = −3."""

import pytest
import torch

from bisweep.methods import METHODS, Problem, UsageError, solve
from bisweep.tasks.contract.quadratic import Quadratic

A, B, V0, THETA0 = 0.1, 0.05, 0.5, 2.0
PROBLEM = Problem.from_functions(lambda v, theta: ((theta - 1) ** 2 + v**2) / 2, lambda v, theta: g(v, theta))


def g(v, theta):
    return theta**2 - 3 * v * theta


def g_theta(v, theta):
    return 2 * theta - 3 * v


def hypergradient(v, theta, h=0.2, terms=3):
    return v + 3 * h * sum((1 - 2 * h) ** j for j in range(terms)) * (theta - 1)


def run(name, steps, v0=V0, theta0=THETA0, seed=0, problem=PROBLEM, **settings):
    v, theta = (torch.tensor([[start]], dtype=torch.float64) for start in (v0, theta0))
    method = METHODS[name](inner_lr=A, outer_lr=B, **settings)
    method = method.stack([method], like=v)
    state = method.start(problem, v, theta, seed)
    for _ in range(steps):
        state = method.advance(problem, state)
    return state


def assert_at(state, v, theta):
    assert (state.v.item(), state.theta.item()) == pytest.approx((v, theta), abs=1e-12)


@pytest.mark.parametrize("barrier", ["gradient", "gap", "norm"])
def test_bome_barriers(barrier):
    theta_hat = THETA0 - A * g_theta(V0, THETA0)
    q_v, q_theta, gap = -3 * (THETA0 - theta_hat), g_theta(V0, THETA0), g(V0, THETA0) - g(V0, theta_hat)
    squared = q_v**2 + q_theta**2
    phi = 5 * {"gradient": squared, "gap": gap, "norm": squared**0.5}[barrier]
    multiplier = (phi - q_v * V0 - q_theta * (THETA0 - 1)) / squared
    assert multiplier > 0
    d_v, d_theta = V0 + multiplier * q_v, THETA0 - 1 + multiplier * q_theta

    state = run("bome", 1, inner_steps=1, theta_lr=0.02, eta=5, barrier=barrier)
    assert_at(state, V0 - B * d_v, THETA0 - 0.02 * d_theta)
    logged = {name: figure.item() for name, figure in state.log.items()}
    assert logged == pytest.approx(
        {"multiplier": multiplier, "gap": gap, "stationarity": d_v**2 + d_theta**2 + gap}
    )


@pytest.mark.parametrize(("theta0", "eta"), [(THETA0, 0.01), (0.75, 0.5)], ids=["f helps enough", "no gap"])
def test_bome_follows_f_alone(theta0, eta):
    state = run("bome", 1, theta0=theta0, inner_steps=1, theta_lr=0.02, eta=eta)
    assert_at(state, V0 - B * V0, theta0 - 0.02 * (theta0 - 1))


def test_penalty_tightens_when_its_subproblem_is_solved():
    v, theta, a, b, nu, velocity, tightened = 0.3, 0.6, A, B, 1e-4, 0, []
    lam = tolerance = gamma = 0.5
    for _ in range(25):
        descent = theta - 1 + lam * g_theta(v, theta) + 2 * (nu + gamma * g_theta(v, theta))
        theta -= a * descent
        slope = g_theta(v, theta)
        direction = v - 3 * (nu + gamma * slope)
        velocity = 0.5 * velocity + direction
        v -= b * velocity
        tightened.append(descent**2 + direction**2 < tolerance**2)
        if tightened[-1]:
            gamma *= 1.1
            tolerance, lam, a, b, nu, velocity = (
                0.9 * tolerance,
                0.9 * lam,
                0.9 * a,
                0.9 * b,
                nu + gamma * slope,
                0,
            )
    assert 2 < sum(tightened) < 25
    assert_at(run("penalty", 25, 0.3, 0.6, inner_steps=1, coefficient=0.5, momentum=0.5), v, theta)


def test_conjugate_gradients_stop_at_zero_curvature():
    bilinear = Problem.from_functions(lambda v, theta: v * theta, lambda v, theta: -v * theta)
    theta = THETA0 + A * V0
    assert_at(run("aid_cg", 1, problem=bilinear, inner_steps=1), V0 - B * theta, theta)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("target", [0.3, 0.7, 1.1, 1.9])
def test_conjugate_gradients_stop_where_only_rounding_curves(target, dtype):
    singular = Problem.from_functions(
        lambda v, theta: target * theta[0] + theta[1], lambda v, theta: 0.35 * theta[0] ** 2 - v * theta[0]
    )
    start = torch.zeros(1, dtype=dtype), torch.zeros(2, dtype=dtype)
    one, many = (solve(METHODS["aid_cg"](solver_steps=k), singular, *start, 1).v for k in (1, 10))
    assert one == many != 0


def test_conjugate_gradients_stop_at_zero_residual():
    theta = THETA0 - A * g_theta(V0, THETA0)
    assert_at(run("aid_cg", 1, inner_steps=1, solver_steps=50), V0 - B * (V0 + 1.5 * (theta - 1)), theta)


def test_stocbio():
    theta = THETA0 - A * g_theta(V0, THETA0)
    state = run("stocbio", 1, inner_steps=1, solver_steps=2, neumann_lr=0.2)
    assert_at(state, V0 - B * hypergradient(V0, theta), theta)


def test_ttsa_averages_to_the_neumann_series():
    theta = THETA0 - A * g_theta(V0, THETA0)
    ends = {run("ttsa", 1, seed=seed, solver_steps=2, neumann_lr=0.2).v.item() for seed in range(20)}
    assert len(ends) == 3
    assert sum(ends) / 3 == pytest.approx(V0 - B * hypergradient(V0, theta))


def test_ttsa_has_two_timescales():
    v, theta = V0, THETA0
    for k in (1, 2, 3):
        theta -= A * k**-0.4 * g_theta(v, theta)
        v -= B * k**-0.6 * v
    assert_at(run("ttsa", 3, neumann_lr=1e-15), v, theta)


def test_amigo_warm_starts():
    v, theta, u = V0, THETA0, 0
    for _ in range(3):
        theta -= A * g_theta(v, theta)
        u -= A * (2 * u - (theta - 1))
        v -= B * (v + 3 * u)
    assert_at(run("amigo", 3, inner_steps=1, solver_steps=1), v, theta)


@pytest.mark.parametrize(("name", "power"), [("soba", 0.5), ("saba", 0)])
def test_soba_and_saba_move_everything_at_once(name, power):
    v, theta, u = V0, THETA0, 0
    for k in (1, 2, 3):
        a, b = A * k**-power, B * k**-power
        v, theta, u = v - b * (v - 3 * u), theta - a * g_theta(v, theta), u - a * (2 * u + theta - 1)
    assert_at(run(name, 3), v, theta)


def test_saba_refuses_tables_past_its_limit():
    problem = Problem.from_functions(g, g, outer_rows=10**6, inner_rows=10**6)
    with pytest.raises(UsageError, match=r"tables would take 11\.2 GiB.*raise batch_size"):
        solve(METHODS["saba"](batch_size=1), problem, torch.zeros(1), torch.zeros(1000), 1)


def test_saba_holds_the_entries_that_it_says():
    quadratic, method = Quadratic(), METHODS["saba"](batch_size=25)
    state = method.start(quadratic.problem, quadratic.v0[None], quadratic.theta0[None])
    for _ in range(20):
        state = method.advance(quadratic.problem, state)
    held = sum(tensor.numel() for name, tensor in state.memory.items() if name not in ("u", "v_velocity"))
    assert held == method.table_entries(60, 60, 2, 3)


def test_mrbo_without_noise_follows_the_estimate():
    v, theta = V0, THETA0
    for k in (1, 2, 3):
        rate = k ** (-1 / 3)
        v, theta = v - B * rate * hypergradient(v, theta), theta - A * rate * g_theta(v, theta)
    assert_at(run("mrbo", 3, solver_steps=2, neumann_lr=0.2), v, theta)


@pytest.mark.parametrize(("forgetting", "kept"), [(0.5, 1 - 0.5 * 2 ** (-2 / 3)), (10, 0)])
def test_mrbo_forgets_an_error_at_its_rate(forgetting, kept):
    method, state = METHODS["mrbo"](forgetting=forgetting), run("mrbo", 1)
    exact, off = (method.advance(PROBLEM, state.update(d_v=state["d_v"] + error)) for error in (0, 1))
    assert (off["d_v"] - exact["d_v"]).item() == pytest.approx(kept)


def test_vrbo_without_noise_tracks_the_estimate():
    v, theta = V0, THETA0
    for _ in range(4):
        v -= B * hypergradient(v, theta)
        for _ in range(2):
            theta -= A * g_theta(v, theta)
    assert_at(run("vrbo", 4, inner_steps=2, solver_steps=2, neumann_lr=0.2), v, theta)


def test_f2sa():
    v, theta, z = V0, THETA0, THETA0
    for lam in (0.5, 1.5, 2.5):
        z -= A * g_theta(v, z)
        theta -= A / max(1, lam) * (theta - 1 + lam * g_theta(v, theta))
        v -= B * (v - 3 * lam * (theta - z))
    assert_at(run("f2sa", 3, inner_steps=1, multiplier=0.5, multiplier_growth=1), v, theta)


def test_borep_moves_theta_on_every_other_step():
    v, theta, u, m = V0, THETA0, 0, 0
    for step in range(5):
        u -= 0.2 * (2 * u - (theta - 1))
        m = 0.9 * m + 0.1 * (v + 3 * u)
        for _ in range(0 if step % 2 else 3):
            theta -= A * g_theta(v, theta)
        v -= B * m / abs(m)
    assert_at(run("borep", 5, neumann_lr=0.2), v, theta)


def test_f2sa2():
    v, plus, minus = V0, THETA0, THETA0
    for _ in range(3):
        plus -= A * (g_theta(v, plus) + (plus - 1) / 4)
        minus -= A * (g_theta(v, minus) - (minus - 1) / 4)
        v -= B * (v - 2 * 3 * (plus - minus))
    assert_at(run("f2sa2", 3, inner_steps=1, multiplier=4, outer_optimizer="sgd"), v, plus)


def test_vpbgd():
    v, theta, z = V0, THETA0, THETA0
    for gamma, scale in ((0, 1), (2, 1 / 2), (4, 1 / 4), (4, 1 / 4)):
        z -= A * g_theta(v, z)
        d_v, d_theta = v - 3 * gamma * (theta - z), theta - 1 + gamma * g_theta(v, theta)
        v, theta = v - B * scale * d_v, theta - A * scale * d_theta
    assert_at(run("vpbgd", 4, inner_steps=1, gamma_start=0, gamma_end=4, ramp_steps=2), v, theta)
