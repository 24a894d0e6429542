import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

from bisweep.methods import METHODS, AutogradObjective, Box, Problem, StochasticMethod
from bisweep.methods.core import scattered
from bisweep.tasks import TASKS, Pack, onednn
from bisweep.tasks.cleaning import sparse
from bisweep.tasks.cleaning.data import Scale
from bisweep.tasks.cleaning.features import BLOCK_ROWS, DenseFeatures
from bisweep.tasks.cleaning.objective import CrossEntropy
from bisweep.tasks.cleaning.sparse import MixedFeatures

CLASSES, PACK, MEAN, DEVIATION = 4, 3, 30.0, 70.0


def pixels(rows, dense_columns, sparse_columns):
    """Shuffled columns of both kinds, one of them empty, and one empty row."""
    generator = torch.Generator().manual_seed(0)
    shares = torch.tensor([0.8] * dense_columns + [0.05] * sparse_columns + [0.0])
    shares = shares[torch.randperm(len(shares), generator=generator)]
    raw = torch.randint(256, (rows, len(shares)), generator=generator, dtype=torch.uint8)
    raw *= torch.rand(raw.shape, generator=generator) < shares
    raw[1] = 0
    return raw


def objectives(raw, weighted):
    """The closed form, and the same function through autograd in float64."""
    labels = torch.randint(CLASSES, (len(raw),), generator=torch.Generator().manual_seed(1))
    x, ridge = F.pad((raw.double() - MEAN) / DEVIATION, (0, 1), value=1.0), 0.01 * weighted

    def values(v, theta, rows):
        logits = theta.view(len(theta), CLASSES, -1) @ x[rows].T
        losses = F.cross_entropy(logits, labels[rows].expand(len(theta), -1), reduction="none")
        return (v[:, rows] * losses if weighted else losses).mean(dim=1) + ridge * theta.square().sum(dim=1)

    features = Scale(MEAN, DEVIATION).features(raw, raw.device)
    closed = CrossEntropy(features, labels, CLASSES, weighted=weighted, ridge=ridge)
    return closed, AutogradObjective(values, len(raw))


def arguments(raw, dtype, scale=0.3, pack=PACK):
    generator = torch.Generator().manual_seed(2)
    theta, u, w = scale * torch.randn(3, pack, CLASSES * (raw.shape[1] + 1), generator=generator, dtype=dtype)
    return torch.rand(pack, len(raw), generator=generator, dtype=dtype), theta, u, w


def quantities(objective, v, theta, u, w):
    point = objective.at(v, theta)
    products = [point.hvp(u), point.mixed(u), point.hvp(u), point.mixed(w), point.hvp(w), point.mixed(u)]
    return [*products, point.value, point.grad_v, point.grad_theta]


def assert_agree(closed, reference, given, tolerance):
    expected = quantities(reference, *(tensor.double() for tensor in given))
    for ours, theirs in zip(quantities(closed, *given), expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=tolerance * float(theirs.abs().max()))


FORMS = {
    "float64": (lambda: pixels(BLOCK_ROWS + 7, 5, 3).double(), DenseFeatures, 1e-12),
    "small": (lambda: pixels(50, 5, 3), DenseFeatures, 1e-5),
    "dense": (lambda: pixels(BLOCK_ROWS + 7, 120, 3), DenseFeatures, 1e-5),
    "mixed": (lambda: pixels(2 * BLOCK_ROWS + 1, 90, 110), MixedFeatures, 1e-5),
    "all sparse": (lambda: pixels(BLOCK_ROWS, 0, 110).float(), MixedFeatures, 1e-5),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("pack", [1, PACK])
@pytest.mark.parametrize("form", FORMS)
def test_closed_forms_equal_autograd_in_full_and_in_batches(form, pack, weighted, monkeypatch):
    monkeypatch.setattr(sparse, "SPARSE_BATCH_ROWS", 5)  # so that the first batch of a pack may be sparse
    monkeypatch.setattr(sparse, "SPARSE_BATCH_LOGITS", 2 * CLASSES)
    monkeypatch.setattr(onednn, "SMALL_PRODUCT", 0 if weighted else 2**40)  # so that both kernels run
    build, kind, tolerance = FORMS[form]
    raw = build()
    closed, reference = objectives(raw, weighted)
    assert type(closed.features) is kind
    given = arguments(raw, closed.features.dtype, pack=pack)
    assert_agree(closed, reference, given, tolerance)
    for rows in (torch.tensor([40, 3, 17, 1, 22]), torch.tensor([4, 0])):  # a batch, then a batch of that
        closed, reference = closed.batch(rows), reference.batch(rows)
        assert closed.rows == len(rows)
        assert_agree(closed, reference, given, tolerance)


def test_huge_logits_stay_exact():
    raw = pixels(50, 5, 3).double()
    closed, reference = objectives(raw, weighted=True)
    assert_agree(closed, reference, arguments(raw, torch.float64, scale=1000), 1e-9)


@pytest.mark.parametrize("form", ["dense", "mixed"])
def test_a_nan_stays_in_its_row(form):
    raw = FORMS[form][0]()
    closed, _ = objectives(raw, weighted=True)
    given = arguments(raw, torch.float32)
    spoiled = [tensor.index_fill(0, torch.tensor(1), torch.nan) for tensor in given]
    for before, after in zip(quantities(closed, *given), quantities(closed, *spoiled), strict=True):
        assert torch.equal(before[[0, 2]], after[[0, 2]])
        assert after[1].isnan().all()


def test_forward_products_are_shared(monkeypatch):
    raw = pixels(50, 5, 3)
    closed, _ = objectives(raw, weighted=True)
    v, theta, u, _ = arguments(raw, torch.float32)
    calls, forward = [], closed.features.forward
    monkeypatch.setattr(closed.features, "forward", lambda weights: calls.append(1) or forward(weights))
    point = closed.at(v, theta)
    point.hvp(u), point.mixed(u), point.value, point.grad_v
    assert not torch.equal(closed.at(1 - v, theta).grad_theta, point.grad_theta)
    assert len(calls) == 2  # X θ and X u


def test_old_points_are_freed_without_the_garbage_collector():
    raw = pixels(50, 5, 3)
    closed, _ = objectives(raw, weighted=True)
    v, theta, u, w = arguments(raw, torch.float32)
    gc.disable()
    try:
        first = theta.clone()
        alive = weakref.ref(first)
        quantities(closed, v, first, u, w)
        del first
        assert alive() is not None
        closed.at(v, theta)
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize(
    "name", [name for name, kind in METHODS.items() if issubclass(kind, StochasticMethod)]
)
def test_touching_only_a_batchs_entries_of_v_changes_no_step(name, momentum, monkeypatch):
    task = TASKS["cleaning-digits"]()
    rows = [task.configure(name, {"momentum": momentum, "outer_lr": rate}) for rate in (0.01, 30.0)]

    def saved_after_three_steps():
        learner = task.learner(Pack(rows))
        learner.state = learner.state.update(v=learner.state.v + 0.6 * (torch.arange(1000) % 2))  # infeasible
        for _ in range(3):
            learner.advance()
        return learner.save(1)["tensors"]

    expected = saved_after_three_steps()
    monkeypatch.setattr(scattered, "LEAST_ENTRIES", 0)
    found = saved_after_three_steps()
    assert all(type(tensor) is torch.Tensor for tensor in found.values())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_scattered_direction_is_an_ordinary_tensor_to_a_users_method():
    full = torch.tensor([[0.0, 2.0, 0.0, -3.0]])
    leaf = torch.ones(1, 4, requires_grad=True)
    uses = [
        lambda x: x + 1 - x * x,
        lambda x: leaf - x,
        lambda x: torch.cat([x, x]).sign(),
        lambda x: torch.tensor(x.tolist()) + torch.from_numpy(x.numpy()),
        lambda x: torch.autograd.grad(2 * leaf, leaf, x)[0],
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: copy.deepcopy(x),
        lambda x: (x.clamp_(-1, 1), Problem(None, None, Box(0, 1)).moved(full + 0.5, 0.1, x))[1],
    ]
    for use in uses:
        direction = scattered.Scattered(full.shape, torch.tensor([3, 1]), torch.tensor([[-3.0, 2.0]]))
        assert torch.equal(use(direction), use(full.clone()))
