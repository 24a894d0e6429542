import pytest
import torch

from bisweep.methods import Problem
from bisweep.tasks import TASKS, Pack
from bisweep.tasks.hypergradient import hypergradient_norm, minimise


def norm_at(problem, v, theta):
    return hypergradient_norm(problem, v, minimise(problem.inner, v, theta))


def test_the_norm_is_projected_where_v_is_held_at_a_limit():
    # θ* = asinh(v), far from where Newton's plain step would lead; ∇Φ = (θ* − 1) / cosh θ*.
    functions = (
        lambda v, theta: (theta - 1).square().sum() / 2,
        lambda v, theta: (theta.cosh() - v * theta).sum(),
    )
    v = torch.tensor([[0.0, 500.0]], dtype=torch.float64)
    slopes = ((v.asinh() - 1) / v.asinh().cosh())[0]
    free, held = (
        Problem.from_functions(*functions, project)
        for project in (None, lambda v: v.where(v > 9, v.clamp(max=0)))
    )
    assert norm_at(free, v, 0 * v).item() == pytest.approx(slopes.square().sum())
    assert norm_at(held, v, 0 * v).item() == pytest.approx(slopes[1] ** 2)


def test_a_g_that_is_not_strongly_convex_gives_no_figure():
    problem = Problem.from_functions(lambda v, theta: theta.sum(), lambda v, theta: (theta[0] - v[0]) ** 2)
    assert norm_at(problem, torch.ones(1, 1), torch.zeros(1, 2)).isnan()


def test_only_final_runs_that_ask_are_scored_and_nothing_is_charged():
    plain, asking = TASKS["cleaning-digits"](), TASKS["cleaning-digits"](hypergradient_norm=True)
    rows = [plain.configure("bome")]
    assert "hypergradient_norm" not in plain.validate(plain.learner(Pack(rows, final=True)))
    assert "hypergradient_norm" not in asking.validate(asking.learner(Pack(rows)))

    learner = asking.learner(Pack(rows, final=True))
    found = asking.validate(learner)["hypergradient_norm"].item()
    assert learner.meter.total == 0

    # A long inner descent and solve give the same hypergradient, which one step reveals.
    settings = {
        "inner_lr": 1.0,
        "inner_momentum": 0.9,
        "inner_steps": 500,
        "solver_steps": 200,
        "outer_lr": 10.0,
    }
    aid = plain.learner(Pack([plain.configure("aid_cg", settings)]))
    aid.advance()
    assert found == pytest.approx(((aid.state.v - 0.5) / 10).square().sum().item(), rel=0.01)
