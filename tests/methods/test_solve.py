"""`solve` and `Problem.from_functions`, as a user meets them."""

import copy
import subprocess
import sys

import pytest
import torch

from bisweep.methods import METHODS, ObjectiveError, Problem, UsageError, solve

BOME = METHODS["bome"](inner_steps=2)


def f(v, theta):
    return (theta - 1).square().sum()


def g(v, theta):
    return (theta - v.mean()).square().sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("v_shape", "theta_shape"), [((), ()), ((2, 3), (4,)), ((1,), (2, 1, 3))])
def test_shapes_dtype_and_inputs_are_kept(v_shape, theta_shape, dtype):
    def inner(v, theta):
        assert (v.shape, theta.shape) == (v_shape, theta_shape)
        return g(v, theta)

    v0, theta0 = (
        torch.zeros(v_shape, dtype=dtype),
        torch.full(theta_shape, 2.0, dtype=dtype, requires_grad=True),
    )
    result = solve(BOME, Problem.from_functions(f, inner, lambda v: v.clamp(-1, 1)), v0, theta0, 3)
    assert (result.v.shape, result.theta.shape) == (v_shape, theta_shape)
    assert result.v.dtype == result.theta.dtype == dtype
    assert (result.theta != 2).all() and not result.theta.requires_grad
    assert (v0 == 0).all() and (theta0 == 2).all() and theta0.grad is None


@pytest.mark.parametrize("name", METHODS)
def test_every_method_solves_scalars_without_gradient_mode(name):
    with torch.no_grad():
        result = solve(METHODS[name](), Problem.from_functions(f, g), torch.tensor(0.0), torch.tensor(2.0), 2)
    assert result.theta.shape == () and result.theta.dtype == torch.float32
    assert result.theta < 2 and not result.diverged


def test_no_steps_returns_a_copy():
    v0 = torch.zeros(2)
    solve(BOME, Problem.from_functions(f, g), v0, torch.ones(2), 0).v.add_(1)
    assert (v0 == 0).all()


def test_divergence_is_a_result():
    result = solve(
        METHODS["itd"](inner_lr=1e6), Problem.from_functions(f, g), torch.zeros(2), torch.ones(2), 3
    )
    assert result.diverged


def test_the_seed_fixes_the_batches():
    data = torch.arange(20.0)

    def noisy(v, theta, rows):
        return (theta - v - data[rows]).square().mean()

    problem, method = Problem.from_functions(f, noisy, inner_rows=20), METHODS["soba"](batch_size=2)
    ends = [solve(method, problem, torch.zeros(1), torch.zeros(1), 3, seed).theta for seed in (0, 0, 1)]
    assert ends[0] == ends[1] != ends[2]


def vector(v, theta):
    return theta.square()


def detached(v, theta):
    return (theta.detach() - v).square().sum()


def constant(v, theta):
    return torch.tensor(1.0)


def number(v, theta):
    return 1.0


def raising(v, theta):
    raise KeyError("weights")


@pytest.mark.parametrize("role", ["outer", "inner"])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (vector, r"must return a scalar, but returned shape \(2,\)"),
        (detached, "does not depend on theta"),
        (constant, "does not depend on theta"),
        (number, "must return a tensor, not float"),
        (raising, "raised KeyError: 'weights'"),
    ],
)
def test_a_bad_objective_is_named_with_its_cause(role, function, cause):
    problem = Problem.from_functions(**{"outer": f, "inner": g, role: function})
    with pytest.raises(ObjectiveError, match=f"the {role} function `{function.__name__}` {cause}"):
        solve(BOME, problem, torch.zeros(2), torch.ones(2), 1)


def test_an_objective_with_no_derivative_is_named():
    def special(v, theta):
        return torch.special.zeta(theta + 2, v + 1).square().sum()

    with pytest.raises(ObjectiveError, match=r"inner function `special` cannot be differentiated.*zeta"):
        solve(METHODS["aid_cg"](), Problem.from_functions(f, special), torch.zeros(2), torch.ones(2), 1)


def test_a_bad_projection_is_named():
    with pytest.raises(ObjectiveError, match=r"projection `sum` must keep v's shape \(2,\)"):
        solve(BOME, Problem.from_functions(f, g, torch.sum), torch.zeros(2), torch.ones(2), 1)


@pytest.mark.parametrize("rows", [0, -3, 2.5])
def test_a_bad_number_of_rows_is_refused(rows):
    with pytest.raises(UsageError, match="inner_rows must be"):
        Problem.from_functions(f, g, inner_rows=rows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v0": [0.0]}, "v0 must be a floating-point tensor, not list"),
        ({"theta0": torch.ones(2, dtype=torch.int64)}, "theta0 must be a floating-point tensor"),
        ({"v0": torch.ones(2, dtype=torch.float64)}, "must agree"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"method": METHODS["bome"]}, r"method must be .* METHODS\['bome'\]\(\)"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    arguments = {"method": BOME, "v0": torch.zeros(2), "theta0": torch.ones(2), "steps": 1} | changes
    with pytest.raises(UsageError, match=message):
        solve(problem=Problem.from_functions(f, g), **arguments)


def test_methods_and_tasks_import_without_the_orchestrator():
    script = "import sys, bisweep.methods, bisweep.tasks.contract; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "bisweep.tasks" in loaded.split()
    assert not {"ray", "optuna", "mlflow", "pytest"} & set(loaded.split())


def test_ten_and_ten_steps_equal_twenty():
    data = torch.arange(20.0)
    problem = Problem.from_functions(f, lambda v, theta, rows: g(v + data[rows], theta), inner_rows=20)
    method, start = METHODS["saba"](batch_size=2, momentum=0.5), (torch.zeros(1), torch.ones(2))
    first, whole = (solve(method, problem, *start, steps, seed=3) for steps in (10, 20))
    for _ in range(2):  # resuming leaves the earlier result as it was
        second = solve(method, problem, steps=10, resume=first)
        assert torch.equal(second.v, whole.v) and torch.equal(second.theta, whole.theta)
        assert (second.steps, second.oracle_calls) == (20, whole.oracle_calls)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v0": torch.zeros(2)}, "either v0 and theta0, or resume"),
        ({"seed": 1}, "has the seed 0, not 1"),
        ({"method": METHODS["itd"]()}, "Itd cannot resume a result of Bome"),
        ({"method": METHODS["bome"](schedule="cosine")}, "ends after 2 steps.*total_steps"),
        ({"resume": torch.zeros(2)}, "resume must be a result of solve, not Tensor"),
    ],
)
def test_a_bad_resume_is_refused(changes, message):
    problem = Problem.from_functions(f, g)
    earlier = solve(BOME, problem, torch.zeros(2), torch.ones(2), 2)
    with pytest.raises(UsageError, match=message):
        solve(**{"method": BOME, "problem": problem, "steps": 1, "resume": earlier} | changes)


def test_a_callback_sees_each_step_and_may_stop_the_run():
    arguments, seen = (BOME, Problem.from_functions(f, g), torch.zeros(2), torch.full((2,), 2.0)), []

    def watch(result):
        seen.append((result.steps, result.oracle_calls.total, "gap" in result.log))
        result.theta.zero_()
        return torch.tensor(True) if result.steps == 3 else 17

    stopped = solve(*arguments, 10, callback=watch)
    assert seen == [(1, 4, True), (2, 8, True), (3, 12, True)]
    assert torch.equal(stopped.theta, solve(*arguments, 3).theta)


def test_dictionaries_of_tensors_equal_their_flat_form():
    def joined(parts):
        return torch.cat([parts["weight"].flatten(), parts["bias"][None]])

    def split(flat):
        return {"weight": flat[:4].reshape(2, 2), "bias": flat[4]}

    def project(v):
        return {"bias": v["bias"].clamp(max=0), "weight": v["weight"]}

    start, method = (
        (torch.linspace(-1, 0, 5), torch.linspace(2, 3, 5)),
        METHODS["itd"](inner_lr=0.2, outer_lr=9),
    )
    named = Problem.from_functions(
        lambda v, theta: f(joined(v), joined(theta)), lambda v, theta: g(joined(v), joined(theta)), project
    )
    ours = solve(method, named, steps=1, resume=solve(method, named, *map(split, start), 2))
    flat = solve(method, Problem.from_functions(f, g, lambda v: joined(project(split(v)))), *start, 3)
    torch.testing.assert_close((ours.v, ours.theta), (split(flat.v), split(flat.theta)))


def test_a_bad_entry_of_a_dictionary_is_named():
    theta0 = {"weight": torch.ones(2), "steps": torch.tensor(3)}
    with pytest.raises(UsageError, match=r"theta0\['steps'\] must be a floating-point tensor"):
        solve(BOME, Problem.from_functions(f, g), torch.zeros(2), theta0, 1)


def test_modules_equal_dictionaries_of_their_parameters_and_are_left_unchanged():
    torch.manual_seed(0)
    x, v0 = torch.randn(8, 3), torch.nn.ParameterDict({"decay": torch.zeros(())})
    theta0 = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
    theta0[0].bias.requires_grad_(False)
    before = copy.deepcopy(theta0)

    def problem(call, weight, project):
        return Problem.from_functions(
            lambda v, theta: (call(theta) - x[:, :1]).square().mean(),
            lambda v, theta: (
                (call(theta) - x[:, 1:2]).square().mean() + v["decay"].exp() * weight(theta).square().sum()
            ),
            project,
        )

    modules = problem(
        lambda theta: theta(x), lambda theta: theta[2].weight, lambda v: v["decay"].clamp_(-1, 1e-4)
    )
    method = METHODS["itd"](inner_lr=0.1, outer_lr=1.0, inner_steps=2)
    ours = solve(method, modules, steps=1, resume=solve(method, modules, v0, theta0, 2))
    torch.testing.assert_close(theta0.state_dict(), before.state_dict())

    named = problem(
        lambda theta: torch.func.functional_call(before, theta, x),
        lambda theta: theta["2.weight"],
        lambda v: {"decay": v["decay"].clamp(-1, 1e-4)},
    )
    trained = {name: tensor for name, tensor in theta0.named_parameters() if tensor.requires_grad}
    expected = solve(method, named, dict(v0), trained, 3)
    torch.testing.assert_close(ours.theta.state_dict(), before.state_dict() | expected.theta)
    assert ours.v["decay"] == expected.v["decay"] != 0
    assert [tensor.requires_grad for tensor in ours.theta[0].parameters()] == [True, False]
    assert isinstance(ours.theta[0].weight, torch.nn.Parameter)
