"""A network trains and scores as it does in a plain PyTorch loop."""

from dataclasses import dataclass

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.func import grad, jacrev, jvp, vmap
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from bisweep.methods import ObjectiveError, Problem, UsageError
from bisweep.tasks import ModuleTask, Pack, Preflight
from bisweep.tasks.modules import chunks, passes

STEPS, RATE = 4, 0.3
CLASS_WEIGHTS = torch.tensor([1.0, 9.0])


@dataclass(frozen=True)
class Decay(ModuleTask):
    """A weight decay for a classifier of two classes, of which one is rare."""

    def network(self):
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))

    def modules(self):
        return nn.ParameterDict({"log_decay": torch.tensor(-4.0)}), self.network()

    def dataset(self, split, seed):
        generator = torch.Generator().manual_seed(["train", "val1", "val2", "test"].index(split))
        labels = (torch.rand(60, generator=generator) < 0.2).long()
        return TensorDataset(torch.randn(60, 6, generator=generator) + 2 * labels[:, None], labels)

    def size(self, parameter):
        return parameter.square().sum()

    def inner(self, v, theta, batch):
        loss = self.outer(v, theta, batch)
        decay = v.log_decay.exp() * sum(self.size(x) for x in theta.parameters() if x.requires_grad)
        return (loss[0] + decay, loss[1]) if isinstance(loss, tuple) else loss + decay

    def outer(self, v, theta, batch):
        return F.cross_entropy(theta(batch[0]), batch[1])


def decay(chunk_rows=512, **members):
    return type("Mine", (Decay,), members)(chunk_rows=chunk_rows)


def mean_of(found):
    return found[0] if isinstance(found, tuple) else found


def in_pytorch(task):
    torch.manual_seed(0)
    v, theta = task.modules()
    optimizer = torch.optim.SGD([x for x in theta.parameters() if x.requires_grad], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        mean_of(task.inner(v, theta, task.dataset("train", 0).tensors)).backward()
        optimizer.step()
    return v, theta.eval()


def in_bisweep(task, method="itd", **settings):
    settings = {"inner_lr": RATE} | (settings or {"outer_lr": 0.0, "inner_steps": 1})
    learner = task.learner(Pack([task.configure(method, settings)] * 2))
    for _ in range(STEPS):
        learner.advance()
    return learner


def check(task):
    """The preflight passes, and the scores and what is kept are PyTorch's."""
    assert task.preflight({"itd": task.configure("itd")}).refused == {}
    learner, (v, theta), val2 = in_bisweep(task), in_pytorch(task), task.dataset("val2", 0).tensors
    expected = task.reduce_metrics({name: mean_of(x) for name, x in task.metrics(v, theta, val2).items()})
    expected = {f"val2_{name}": float(torch.as_tensor(x).detach()) for name, x in expected.items()}
    assert {name: x[1].item() for name, x in task.validate(learner).items()} == pytest.approx(expected, 1e-4)
    torch.manual_seed(0)
    loaded = task.modules()[1]
    loaded.load_state_dict(learner.learned(1)["theta"], strict=False)
    torch.testing.assert_close(loaded.eval()(val2[0]), theta(val2[0]), rtol=1e-4, atol=1e-5)


@pytest.fixture(params=[0.0, float("inf")], ids=["loop", "vmap"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(passes, "MARGIN", request.param)


def class_weighted(task, v, theta, batch):
    return F.cross_entropy(theta(batch[0]), batch[1], weight=CLASS_WEIGHTS)


def padded(task, v, theta, batch):
    return F.cross_entropy(theta(batch[0]), batch[1].masked_fill(batch[0][:, 0] < 0.5, -100))


def counted(task, v, theta, batch):
    return padded(task, v, theta, batch), (batch[0][:, 0] >= 0.5).sum()


def normalised(task):
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


NO_PLAIN_MEANS = {
    "class weights": {"outer": class_weighted},
    "padding": {"outer": padded},
    "sum": {
        "outer": lambda task, v, theta, batch: (
            F.cross_entropy(theta(batch[0]), batch[1], reduction="sum") / 60
        )
    },
    "root": {"outer": lambda task, *rest: Decay.outer(task, *rest).sqrt()},
    "BatchNorm": {"network": normalised},
}


@pytest.mark.parametrize("name", NO_PLAIN_MEANS)
def test_a_loss_that_chunks_would_change_is_taken_whole(name):
    check(decay(7, **NO_PLAIN_MEANS[name]))


@pytest.mark.parametrize("noise", [nn.Dropout(0.5), nn.Identity()])
def test_a_plain_mean_stays_in_chunks_even_if_it_is_random(noise):
    def outer(task, v, theta, batch):
        return F.cross_entropy(theta(batch[0] + 0.1 * torch.randn_like(batch[0])), batch[1])

    task = decay(7, network=lambda task: nn.Sequential(noise, nn.Linear(6, 2)), outer=outer)
    assert in_bisweep(task).cache.passes["inner"].chunk_rows(60) == 7


def test_dropout_does_not_hide_class_weights():
    task = decay(
        30, network=lambda task: nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 2)), outer=class_weighted
    )
    assert in_bisweep(task).cache.passes["inner"].chunk_rows(60) == 60


def recall(logits, labels):
    return ((logits.argmax(1) == 1) & (labels == 1)).sum() / (labels == 1).sum().clamp(min=1)


METRICS = {
    "recall": recall,
    "macro F1": lambda logits, labels: f1_score(labels, logits.argmax(1), average="macro"),
    "AUROC": lambda logits, labels: roc_auc_score(labels, logits[:, 0].detach() * logits[:, 1].detach()),
}


def scored_by(metric):
    return lambda task, v, theta, batch: {"loss": metric(theta(batch[0]), batch[1])}


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize("spare", [2**29, 4000], ids=["fits at once", "found out"])
@pytest.mark.parametrize("name", METRICS)
def test_a_metric_is_that_of_the_whole_split(name, spare, monkeypatch):
    monkeypatch.setattr(chunks, "SPARE_BYTES", spare)
    check(decay(7, metrics=scored_by(METRICS[name])))


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(chunks, "SPARE_BYTES", 4000)
    monkeypatch.setattr(chunks, "MOST_BYTES", 4000)


def test_what_can_be_neither_chunked_nor_taken_whole_is_refused(no_room):
    task = decay(7, network=normalised)
    methods = {"bome": task.configure("bome"), "soba": task.configure("soba", {"batch_size": 7})}
    (name, reason), *others = task.preflight(methods).refused.items()
    assert name == "bome" and not others and "BatchNorm" in reason and "task.step_rows" in reason
    assert not decay(7, network=normalised, plain_means=True).preflight(methods).refused
    task = decay(7, metrics=scored_by(METRICS["macro F1"]))
    with pytest.raises(ObjectiveError, match=r"chunk_rows.* `reduce_metrics`"):
        task.preflight({})


def test_counts_and_reduce_metrics_need_no_room(no_room, either_way):
    def metrics(task, v, theta, batch):
        return {"loss": counted(task, v, theta, batch), "logits": theta(batch[0]), "labels": batch[1]}

    def reduce_metrics(task, found):
        last = found["logits"][-1, 0]
        return {"loss": found["loss"], "recall": recall(found["logits"], found["labels"]), "last": last}

    task = decay(3, outer=counted, metrics=metrics, reduce_metrics=reduce_metrics)
    check(task)
    torch.testing.assert_close(*(in_bisweep(x, outer_lr=9.0).state.v for x in (task, decay(outer=padded))))


def test_a_diverged_configuration_does_not_stop_its_packs_scores():
    task = decay(metrics=scored_by(METRICS["AUROC"]))
    learner = in_bisweep(task)
    learner.state = learner.state.update(theta=learner.state.theta * torch.tensor([[torch.nan], [1]]))
    assert task.validate(learner)["val2_loss"].isnan().tolist() == [True, False]


def backbone():
    layers = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh())
    layers[1].running_var.fill_(4.0)
    return layers


def with_statistics_held(task):
    network = normalised(task)
    network[1].eval()
    return network


def tied(task):
    network = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 2))
    network[2].weight = network[0].weight
    return network


def pruned(task):
    network = Decay.network(task)
    prune.l1_unstructured(network[0], "weight", 0.5)
    return network


class Tokens(nn.Module):
    def forward(self, inputs):
        return inputs.abs().mul(3).long().clamp(max=11)


class Constrained(nn.Linear):
    def forward(self, inputs):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
        return super().forward(inputs)


def hooked(register):
    def network(task):
        network = Decay.network(task)
        register(network)
        return network

    return network


def halve_gradient(parameter):
    parameter.grad.mul_(0.5)


KEEP = torch.tensor([0.0, 1, 1, 0, 1, 0])
NETWORKS = {
    "frozen in eval": lambda task: nn.Sequential(backbone().requires_grad_(False).eval(), nn.Linear(8, 2)),
    "statistics held": with_statistics_held,
    "BatchNorm": normalised,
    "tied": tied,
    "pruned": pruned,
    "max_norm": lambda task: nn.Sequential(
        Tokens(), nn.Embedding(13, 4, max_norm=1.0), nn.Flatten(), nn.Linear(24, 2)
    ),
    "weight constraint": lambda task: Constrained(6, 2),
    "mask": hooked(lambda net: net[0].weight.register_hook(lambda gradient: gradient * KEEP)),
    "clipping": hooked(lambda net: net[2].weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))),
    "decay": hooked(lambda net: net[0].bias.register_hook(lambda gradient: gradient + net[0].bias.data)),
    "after accumulating": hooked(
        lambda net: net[0].weight.register_post_accumulate_grad_hook(halve_gradient)
    ),
    "backward hook": hooked(lambda net: net[1].register_full_backward_hook(lambda _, x, y: (2 * x[0],))),
    "forward hook": hooked(lambda net: net[1].register_forward_hook(lambda _, x, y: 2 * y)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_trains_as_it_would_alone(name, either_way):
    check(decay(25, network=NETWORKS[name]))


@pytest.mark.parametrize("method", ["aid_cg", "bome", "soba"])
def test_a_mask_holds_under_every_kind_of_step(method):
    task = decay(network=NETWORKS["mask"])
    learner = in_bisweep(task, method, outer_lr=1.0)
    moved = learner.learned(0)["theta"]["0.weight"] - learner.cache.networks.theta.module[0].weight
    assert moved.any(dim=0).equal(KEEP.bool()) and not learner.diverged().any()


def test_a_model_that_is_all_in_eval_keeps_dropout_in_its_trained_parts():
    network = nn.Sequential(backbone().requires_grad_(False), nn.Dropout(0.5), nn.Linear(8, 2)).eval()
    modes = set()
    for layer in (network[0][2], network[1]):
        layer.register_forward_hook(lambda layer, *_: modes.add((layer is network[1], layer.training)))
    in_bisweep(decay(network=lambda task: network))
    assert modes == {(False, False), (True, True)}


def test_a_layer_that_the_task_keeps_is_left_in_its_mode():
    shared = backbone().requires_grad_(False)
    task = decay(network=lambda task: nn.Sequential(shared, nn.Linear(8, 2)))
    task.validate(in_bisweep(task))
    assert all(layer.training for layer in shared.modules())


def test_a_checkpoint_with_the_statistics_of_a_frozen_layer_loads():
    task = decay(
        network=lambda task: nn.Sequential(backbone().requires_grad_(False).eval(), nn.BatchNorm1d(8))
    )
    learner = in_bisweep(task)
    saved = learner.save(0)
    learner.load([saved | {"buffers": [*backbone().buffers(), *saved["buffers"]]}] * 2)
    torch.testing.assert_close(learner.save(0), saved)


def test_two_parameters_in_one_memory_are_refused():
    def network(task):
        network = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        network[1].weight.data = network[0].weight.data.T
        return network

    with pytest.raises(UsageError, match=r"'1\.weight' and '0\.weight' .* same memory"):
        in_bisweep(decay(network=network))


SQUARES = {
    "norm": lambda x: x.norm() ** 2,
    "linalg": lambda x: torch.linalg.norm(x).square(),
    "norm of norms": lambda x: torch.linalg.vector_norm(torch.norm(x, dim=-1)).pow(2),
    "root": lambda x: x.square().sum().sqrt() ** 2,
    "power": lambda x: (x.square().sum() ** 0.5) ** 2,
    "distance": lambda x: torch.dist(x, torch.zeros_like(x)) ** 2,
    "abs": lambda x: x.abs().pow(2).sum(),
    "checkpointed": lambda x: checkpoint(lambda x: x.norm() ** 2, x, use_reentrant=False),
}


def products(task):
    learner = in_bisweep(task, "soba", outer_lr=1.0)
    v, theta = learner.state.v, torch.zeros_like(learner.state.theta)
    point = learner.problem.inner.at(v, theta)
    return learner.state.v, point.grad_theta, point.hvp(theta + 1), point.mixed(theta + 1)


@pytest.mark.parametrize("name", SQUARES)
def test_a_squared_norm_has_the_derivatives_of_a_sum_of_squares_at_zero(name, either_way):
    torch.testing.assert_close(products(decay(size=staticmethod(SQUARES[name]))), products(decay()))


@pytest.mark.parametrize("size", [torch.norm, lambda x: x.square().sum().sqrt()])
def test_a_norm_that_is_not_squared_adds_nothing_at_zero(size):
    found, without = (products(decay(size=staticmethod(x)))[1:] for x in (size, lambda x: 0 * x.sum()))
    torch.testing.assert_close(found, without)


def test_a_squared_norm_is_smooth_in_plain_functions_too():
    inner = Problem.from_functions(*[lambda v, theta: v[0] * theta.norm() ** 2] * 2).inner
    hvp = inner.at(torch.full((2, 1), 3.0), torch.zeros(2, 4)).hvp(torch.ones(2, 4))
    torch.testing.assert_close(hvp, torch.full((2, 4), 6.0))


def by_autograd(network, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(network(x).sum(), x, create_graph=True)[0][:, 0]


SLOPES = {
    "autograd": by_autograd,
    "grad": lambda network, x: grad(lambda x: network(x).sum())(x)[:, 0],
    "jacrev": lambda network, x: vmap(jacrev(network))(x).sum(1)[:, 0],
    "jvp": lambda network, x: jvp(network, (x,), (torch.eye(6)[0].repeat(len(x), 1),))[1].sum(1),
}


@pytest.mark.parametrize("name", SLOPES)
def test_a_loss_may_take_a_derivative_of_its_own(name):
    def outer(task, v, theta, batch):
        return Decay.outer(task, v, theta, batch) + SLOPES[name](theta, batch[0]).square().mean()

    task = decay(outer=outer, predict=lambda task, v, theta, batch: theta(batch[0]))
    check(task)
    assert task.preflight({}) == Preflight({}, [])


def test_second_derivatives_of_attention_are_given_their_memory():
    class Attention(nn.Linear):
        def forward(self, inputs):
            x = super().forward(inputs).view(len(inputs), 1, 200, 4)
            return F.scaled_dot_product_attention(x, x, x).mean((1, 2))

    task = decay(network=lambda task: Attention(6, 800))
    first, second = (task.memory(task.configure(name), 1) for name in ("bome", "aid_cg"))
    assert first < 60 * 200**2 * 4 < second / 3
