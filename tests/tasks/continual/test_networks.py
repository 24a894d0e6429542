import pytest
import torch
from torch.nn import functional

from bisweep.tasks.continual.loss import Divergence
from bisweep.tasks.continual.mlp import Mlp, NonzeroPixels
from bisweep.tasks.continual.network import Loss, Network
from bisweep.tasks.continual.resnet import ResNet
from bisweep.tasks.continual.rows import Rows


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def random_start(network, generator, size=12):
    theta = network.initial_theta(generator)
    v = network.controller.initial(generator) if network.controller else torch.empty(1, 0)
    inputs = torch.rand(size, network.features, generator=generator)
    labels, tasks = (torch.randint(n, (size,), generator=generator) for n in (network.classes, 3))
    # Moved off the start, where biases are zero.
    v, theta = (tensor + 0.02 * torch.randn(tensor.shape, generator=generator) for tensor in (v, theta))
    return v, theta, Rows(inputs, labels, tasks)


@pytest.mark.parametrize("embedding", [4, None])
@pytest.mark.parametrize(("features", "width", "size"), [(20, 8, 12), (784, 256, 49)])
def test_the_perceptrons_closed_forms_equal_autograd(generator, embedding, features, width, size):
    network = Mlp(features, 5, width, 3, embedding)
    v, theta, rows = random_start(network, generator, size)
    soft = Divergence(torch.randn(size, 5, generator=generator).softmax(1), torch.rand(size, 1), 5.0)
    loss = Loss(network, rows, [*network.cross_entropy(rows).terms, soft])
    with torch.no_grad():
        closed, automatic = loss.at(v, theta), Network.point(network, loss, v, theta)
        pairs = [
            (getattr(closed, name), getattr(automatic, name)) for name in ("value", "grad_v", "grad_theta")
        ]
        for u in torch.randn(2, *theta.shape, generator=generator):
            pairs += [(closed.hvp(u), automatic.hvp(u)), (closed.mixed(u), automatic.mixed(u))]
    for ours, theirs in pairs:
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


def test_a_modulated_layer_is_the_papers(generator):
    network = Mlp(20, 5, 8, 3, 4)
    v, theta, rows = random_start(network, generator)
    modulation = network.controller.modulation(v)
    torch.testing.assert_close(modulation.norm(dim=2), torch.ones(3, 4))
    a = rows.inputs
    for layer in (0, 1):
        h = functional.linear(a, *network.layers(theta)[layer])
        a = h.relu() + (modulation[rows.tasks, 2 * layer] * h + modulation[rows.tasks, 2 * layer + 1]).relu()
    expected = functional.linear(a, *network.layers(theta)[2])
    torch.testing.assert_close(network.logits(v, theta, rows.inputs, rows.tasks), expected)


def test_sparse_scoring_equals_permuting_the_rows(generator):
    network = Mlp(20, 5, 8, 3, 4)
    v, theta, rows = random_start(network, generator)
    inputs, order = rows.inputs * (rows.inputs > 0.6), torch.randperm(20, generator=generator)
    inputs[4] = 0
    sparse = network.sparse_logits(v, theta, [NonzeroPixels.of(part) for part in inputs.split(5)], order, 2)
    torch.testing.assert_close(sparse, network.logits(v, theta, inputs[:, order], torch.tensor([2])))


def test_the_resnet_has_the_size_of_a_resnet18_with_20_filters(generator):
    # The stem and the four stages, kernels and normalisation, worked by hand; then 17 heads of 5 classes.
    expected = 580 + 14_560 + 51_600 + 205_600 + 820_800 + 85 * 161
    assert ResNet(5, 20, 17, None).initial_theta(generator).shape == (1, expected)


def test_a_task_moves_only_its_own_head_and_embedding(generator):
    network = ResNet(5, 2, 3, 4)
    v, theta, rows = random_start(network, generator)
    point = network.cross_entropy(rows._replace(tasks=torch.ones_like(rows.tasks))).at(v, theta)
    for by_task in (point.grad_theta[0, -15:].view(3, 5), point.grad_v[0, :12].view(3, 4)):
        assert by_task.any(dim=1).tolist() == [False, True, False]


def test_measured_statistics_make_a_prediction_independent_of_its_batch(generator):
    network = ResNet(5, 2, 3, 4)
    v, theta, rows = random_start(network, generator, size=64)
    statistics = network.statistics(v, theta, rows)
    together = network.logits(v, theta, rows.inputs, rows.tasks, statistics)
    torch.testing.assert_close(
        network.logits(v, theta, rows.inputs[:1], rows.tasks[:1], statistics), together[:1]
    )
    torch.testing.assert_close(together, network.logits(v, theta, rows.inputs, rows.tasks), atol=0.03, rtol=0)
