import pytest
import torch

from bisweep.methods import METHODS, AutogradObjective, UsageError
from bisweep.tasks import TASKS, Pack
from bisweep.tasks.contract import check_task
from bisweep.tasks.hypergradient import hypergradient_norm, minimise

CPU = torch.device("cpu")
SIZES = {"inner_rows": 1024, "outer_rows": 256, "theta_size": 12, "v_size": 3}
SMALL = TASKS["quadratic"](**SIZES)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


@pytest.mark.parametrize("condition_number", [1.0, 10.0, 1000.0])
def test_the_spectrum_and_the_coupling_are_exact(condition_number):
    inner = TASKS["quadratic"](condition_number, **SIZES).problem(CPU).inner
    g, basis = inner.at(random(12, 3), random(12, 12)), torch.eye(12).double()
    spectrum = torch.linalg.eigvalsh(g.hvp(basis))
    assert spectrum[[0, -1]].tolist() == pytest.approx([1 / condition_number, 1])
    assert torch.linalg.svdvals(g.mixed(basis)).tolist() == pytest.approx([0.1] * 3)


@pytest.mark.parametrize("rows", [None, torch.tensor([5, 0, 77])], ids=["all", "batch"])
def test_closed_forms_equal_autograd(rows):
    ours = SMALL.problem(CPU).inner

    def function(v, theta, rows):
        p, y = ours.table[rows, :-1], ours.table[rows, -1]
        return (torch.cat([v, theta], dim=1) @ p.T - y).square().mean(dim=1) / 2

    v, theta, u, found = random(2, 3), random(2, 12), random(2, 12).flip(1), []
    for objective in (ours, AutogradObjective(function, ours.rows)):
        point = (objective if rows is None else objective.batch(rows)).at(v, theta)
        found.append([point.value, point.grad_v, point.grad_theta, point.hvp(u), point.mixed(u)])
    torch.testing.assert_close(*found)


def test_the_criterion_equals_an_exact_solve():
    learner = SMALL.learner(Pack([SMALL.configure("soba")]))
    v, problem = learner.state.v, SMALL.problem(CPU)
    solved = hypergradient_norm(problem, v, minimise(problem.inner, v, learner.state.theta))
    torch.testing.assert_close(SMALL.validate(learner)["hypergradient_norm"], solved)


def test_variance_reduction_reaches_the_optimum_where_plain_batches_stall():
    ends = {}
    for name, extra in {"soba": {}, "saba": {}, "srba": {"period": 16}}.items():
        method = SMALL.configure(name, {"inner_lr": 0.2, "outer_lr": 0.2, "batch_size": 64, **extra})
        learner = SMALL.learner(Pack([method]))
        while learner.meter.total < 300 * learner.rows_per_pass:
            learner.advance()
        ends[name] = SMALL.validate(learner)["hypergradient_norm"].item()
    assert max(ends["saba"], ends["srba"]) < 1e-8 < ends["soba"]


def test_the_task_keeps_the_contract():
    check_task(SMALL, "srba")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"condition_number": 0.5}, "condition_number must be at least 1"),
        ({"v_size": 101}, "may not exceed theta_size"),
        ({"outer_rows": 50}, "at least v_size \\+ theta_size"),
        ({"inner_rows": 10**9}, "more than 2 GiB"),
    ],
)
def test_impossible_sizes_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        TASKS["quadratic"](**settings)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("method", METHODS)
def test_cuda_equals_the_cpu(method, optimizer, check_on_cuda):
    settings = {"outer_optimizer": optimizer, "inner_optimizer": optimizer, "schedule": "cosine"}
    check_on_cuda(SMALL, [SMALL.configure(method, settings | {"inner_lr": rate}) for rate in (0.01, 0.02)])
