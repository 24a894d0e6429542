import pytest
import torch

from bisweep.methods import METHODS, Problem
from bisweep.search_spaces.loader import load_space
from bisweep.tasks import TASKS, Pack
from bisweep.tasks.contract import check_task

X = torch.tensor([[1.0, 3, -2, -3], [3, 1, 2, 2]], dtype=torch.float64)
CORESET, MINIMAX, NONSINGLETON = (TASKS[f"toy-{name}"] for name in ("coreset", "minimax", "nonsingleton"))
AS_WRITTEN = {
    CORESET(): (
        lambda v, t: (t[0] - 3) ** 2 + (t[1] + 2) ** 2,
        lambda v, t: (t - X @ v.softmax(0)).square().sum(),
    ),
    MINIMAX(): (lambda v, t: v * t, lambda v, t: -v * t),
    NONSINGLETON(): (
        lambda v, t: (v - t[1]) ** 2 / 2 + (t[0] - 1) ** 2 / 2,
        lambda v, t: t[0] ** 2 / 2 - v * t[0],
    ),
    NONSINGLETON(form="printed"): (
        lambda v, t: (t[0] - v) ** 2 + (t[1] - 1) ** 2,
        lambda v, t: (t[0] - v) ** 2,
    ),
}


def trained(task, method, steps, **settings):
    learner = task.learner(Pack([task.configure(method, settings)]))
    for _ in range(steps):
        learner.advance()
    return learner


def scores_at(task, v, theta):
    learner = trained(task, "bsg1", 0)
    learner.state = learner.state.update(v=X.new_tensor([v]), theta=X.new_tensor([theta]))
    return {name: score.item() for name, score in task.validate(learner).items()}


@pytest.mark.parametrize("role", ["outer", "inner"])
@pytest.mark.parametrize("task", AS_WRITTEN, ids=str)
def test_closed_forms_equal_autograd(task, role):
    generator, (v0, theta0) = torch.Generator().manual_seed(0), task.origin()
    v, theta, u = (torch.randn(3, len(like), generator=generator).double() for like in (v0, theta0, theta0))
    problems = (task.problem(like=v), Problem.from_functions(*AS_WRITTEN[task]))
    ours, autograd = (getattr(problem, role).at(v, theta) for problem in problems)
    for name in ("value", "grad_v", "grad_theta"):
        torch.testing.assert_close(getattr(ours, name), getattr(autograd, name))
    torch.testing.assert_close((ours.hvp(u), ours.mixed(u)), (autograd.hvp(u), autograd.mixed(u)))


@pytest.mark.parametrize("task", AS_WRITTEN, ids=str)
def test_toys_keep_the_contract(task):
    check_task(task)


@pytest.mark.parametrize(("start", "theta0"), [("top", [0, 3]), ("left", [-3, 1]), ("right", [3.5, 1])])
def test_bome_reaches_the_coreset_optimum(start, theta0):
    task = CORESET(start=start)
    assert trained(task, "bome", 0).state.theta.tolist() == [theta0]
    learner = trained(task, "bome", 5000)
    scores = task.validate(learner)
    assert scores["distance"] == task.test(learner)["distance"] < 0.2
    assert (scores["hull_point_0"].item(), scores["hull_point_1"].item()) == pytest.approx((3, 1), abs=0.01)


@pytest.mark.parametrize(("task", "optimum"), [(MINIMAX(), 0), (NONSINGLETON(), 1)], ids=str)
def test_bome_reaches_the_other_optima(task, optimum):
    learner = trained(task, "bome", 2000)
    assert task.validate(learner)["distance"] < 1e-3
    assert (torch.cat([learner.state.v, learner.state.theta], dim=1) - optimum).norm() < 1e-3


def test_bvfsm_diverges_on_the_nonsingleton_problem():
    assert trained(NONSINGLETON(), "bvfsm", 5).diverged().all()


def test_the_path_is_recorded_and_not_metered():
    task = CORESET()
    learner = trained(task, "bome", 0, inner_steps=1)
    scores = {name: score.item() for name, score in task.validate(learner).items()}
    expected = {"distance": 13**0.5, "theta_0": 0, "theta_1": 3, "hull_point_0": -0.25, "hull_point_1": 2}
    expected |= {"theta_hat_0": -0.025, "theta_hat_1": 2.9} | {f"v_{index}": 0 for index in range(4)}
    assert scores == pytest.approx(expected)
    assert learner.meter.total == 0
    assert "theta_hat_0" not in task.validate(trained(task, "itd", 0))


def test_the_coreset_optimum_is_the_hull_point_nearest_the_target():
    details = CORESET().details(None, 0)
    hull, target, optimum = (X.new_tensor(details[name]) for name in ("hull", "target", "optimum"))
    assert optimum.tolist() in hull.tolist()
    assert ((X.T - optimum) @ (target - optimum) <= 0).all()


def test_nonsingleton_distances():
    expected = {
        "f_distance": 0.5,
        "g_distance": 0.5,
        "v_distance": 1,
        "theta_distance": 2**0.5,
        "distance": 3**0.5,
    }
    assert scores_at(NONSINGLETON(), [0], [0, 0]) == pytest.approx(
        expected | {"v_0": 0, "theta_0": 0, "theta_1": 0}
    )


def test_the_printed_form_is_scored_against_its_line_of_optima():
    printed = NONSINGLETON(form="printed")
    assert scores_at(printed, [7], [7, 1])["distance"] == 0
    assert scores_at(printed, [0], [2, 1])["distance"] == pytest.approx(2**0.5)


@pytest.mark.parametrize("task", [CORESET, MINIMAX, NONSINGLETON])
def test_every_method_has_the_toys_step_size(task):
    rate = 0.5 if task is NONSINGLETON else 0.05
    assert {(config.inner_lr, config.outer_lr) for config in map(task.configure, METHODS)} == {(rate, rate)}


@pytest.mark.parametrize("name", ["paper", "quick"])
@pytest.mark.parametrize("task", [CORESET, MINIMAX, NONSINGLETON])
def test_spaces_hold_the_papers_grid_and_search_every_other_method(task, name):
    space, papers = load_space(task, name), {"bome": 1, "bsg1": 1, "bvfsm": 3, "penalty": 3}
    assert list(space.methods) == list(papers)
    for method in METHODS:
        axes = space.for_method(method, task.configure(method), grid=True)
        points = [axes.configuration(point).values() for point in axes.grid()]
        assert task.configure(method).values() in points
        assert len(points) == papers[method] if method in papers else len(points) >= 20


@pytest.mark.parametrize(("name", "values"), [("eta", [0.1, 0.5, 0.9]), ("inner-steps", [1, 10, 100])])
def test_coreset_ablations(name, values):
    space = load_space(CORESET, name)
    groups = space.for_method("bome", CORESET.configure("bome"), grid=True).split([space.by])
    assert {key: group.size() for key, group in groups.items()} == {
        f"bome[{space.by}={value}]": 1 for value in values
    }


@pytest.mark.parametrize("method", ["bome", "aid_cg", "soba"])
@pytest.mark.parametrize("name", ["toy-coreset", "toy-minimax", "toy-nonsingleton"])
def test_cuda_equals_the_cpu(name, method, check_on_cuda):
    task = TASKS[name]()
    check_on_cuda(task, [task.configure(method)] * 2)
