import numpy as np
import pytest
import scipy.sparse
import torch
from torch.nn.functional import cross_entropy

from bisweep.methods import METHODS, AutogradObjective, Problem, solve
from bisweep.tasks.regularization.data import Columns, halve
from bisweep.tasks.regularization.objective import regularization_problem
from bisweep.tasks.regularization.sparse import Csr, SparseRows
from bisweep.tasks.regularization.task import Newsgroups

ROWS, FEATURES, CLASSES = 12, 14, 3
CPU = torch.device("cpu")


@pytest.fixture
def data():
    """Two halves, with an empty row, an empty feature, and a pair and a triple of identical features."""
    rng = np.random.default_rng(0)
    x = rng.random((2 * ROWS, FEATURES)) * (rng.random((2 * ROWS, FEATURES)) < 0.3)
    x[3], x[:, 2] = 0, 0
    x[:, 5], x[:, 9], x[:, 13] = x[:, 0], x[:, 7], x[:, 7]
    return x, torch.from_numpy(rng.integers(CLASSES, size=2 * ROWS))


def closed_form(x, labels, copies=None, device=CPU):
    x = scipy.sparse.csr_array(x)
    halves = (SparseRows(Csr.from_scipy(x[s]), labels[s], device) for s in (slice(ROWS), slice(ROWS, None)))
    return regularization_problem(*halves, torch.ones(FEATURES).double() if copies is None else copies)


def by_autograd(x, labels):
    x = torch.from_numpy(x)

    def loss(half, theta, rows):
        logits = x[half][rows] @ theta.view(-1, FEATURES, CLASSES)
        return torch.stack([cross_entropy(tensor, labels[half][rows]) for tensor in logits])

    def g(v, theta, rows):
        ridge = theta.view(-1, FEATURES, CLASSES).square() * v.exp().unsqueeze(2)
        return loss(slice(ROWS), theta, rows) + 0.5 * ridge.mean(dim=(1, 2))

    f = AutogradObjective(lambda v, theta, rows: loss(slice(ROWS, None), theta, rows), ROWS)
    return Problem(f, AutogradObjective(g, ROWS))


def random_point(pack):
    generator = torch.Generator().manual_seed(1)
    sizes = (FEATURES, FEATURES * CLASSES, FEATURES * CLASSES)
    return [torch.randn(pack, size, generator=generator, dtype=torch.float64) for size in sizes]


def oracles(objective, v, theta, u):
    point = objective.at(v, theta)
    return [point.hvp(u), point.mixed(u), point.value, point.grad_v, point.grad_theta, point.hvp(2 * u)]


@pytest.mark.parametrize("pack", [1, 3])
@pytest.mark.parametrize("batch", [None, [7, 0, 3, 11], [3]])
@pytest.mark.parametrize("side", ["outer", "inner"])
def test_oracles_equal_autograd(data, side, batch, pack):
    ours, theirs = getattr(closed_form(*data), side), getattr(by_autograd(*data), side)
    if batch:
        ours, theirs = ours.batch(torch.tensor(batch)), theirs.batch(torch.tensor(batch))
    point = random_point(pack)
    assert ours.rows == theirs.rows
    torch.testing.assert_close(oracles(ours, *point), oracles(theirs, *point), rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(point, random_point(pack), rtol=0, atol=0)


def test_a_nan_stays_in_its_row(data):
    inner = closed_form(*data).inner
    v, theta, u = random_point(3)
    alone = oracles(inner, v[1:2], theta[1:2], u[1:2])
    theta[0], v[2] = torch.nan, torch.inf
    torch.testing.assert_close([tensor[1:2] for tensor in oracles(inner, v, theta, u)], alone)


def test_cuda_equals_the_cpu(data, cuda):
    point, rows = random_point(2), torch.tensor([7, 0, 3])
    on_gpu = closed_form(*data, device=cuda).inner.batch(rows)
    expected = oracles(closed_form(*data).inner.batch(rows), *point)
    torch.testing.assert_close(
        oracles(on_gpu, *(tensor.cuda() for tensor in point)), expected, check_device=False
    )


@pytest.mark.parametrize("name", [name for name in sorted(METHODS) if Newsgroups()._merges(METHODS[name]())])
def test_merging_identical_features_keeps_the_iterates(data, name):
    x, labels = data
    columns = Columns.merging(scipy.sparse.csr_array(x))
    assert sorted(columns.copies.tolist()) == [1] * 9 + [2, 3]
    merged = closed_form(columns.merge(scipy.sparse.csr_array(x)), labels, columns.copies)
    wanted = {"inner_lr": 0.5, "outer_lr": 20.0, "theta_lr": 0.5, "inner_steps": 2, "batch_size": 5}
    method = METHODS[name].create({key: wanted[key] for key in wanted.keys() & METHODS[name].specs()})
    v0, theta0 = torch.zeros(11).double(), random_point(1)[1][0, : 11 * CLASSES]

    def spread(flat):
        return columns.spread(flat[None]).flatten()

    ours = solve(method, merged, v0, theta0, steps=4)
    theirs = solve(method, by_autograd(x, labels), spread(v0), spread(theta0), steps=4)
    assert theirs.v.abs().max() > 1e-4
    # Penalty alone acts by entry: its ν/n starts at 1e-4/n in each.
    tolerance = 1e-4 if name == "penalty" else 1e-8
    torch.testing.assert_close(spread(ours.v), theirs.v, rtol=1e-10, atol=tolerance)
    torch.testing.assert_close(spread(ours.theta), theirs.theta, rtol=1e-10, atol=tolerance)


def test_halves_are_stratified_and_follow_the_seed():
    labels = torch.repeat_interleave(torch.arange(4), torch.tensor([5, 8, 3, 10]))
    first, second = halve(labels, seed=0)
    assert sorted([*first, *second]) == list(range(26))
    assert len(first) == len(second)
    assert (labels[first].bincount() - labels[second].bincount()).abs().max() == 1
    assert list(halve(labels, seed=0)[0]) == list(first) != list(halve(labels, seed=1)[0])
