from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from torch import nn

from bisweep.methods import ObjectiveError, UsageError
from bisweep.tasks import NetworkTask, Pack
from bisweep.tasks.contract import check_task


class Blobs(NetworkTask):
    """Two classes, of which a third of the training labels are flipped."""

    def network(self):
        return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh(), nn.Linear(4, 2))

    def split(self, name, seed):
        generator = torch.Generator().manual_seed(["train", "val1", "val2", "test"].index(name))
        labels = torch.arange(60) % 2
        inputs = torch.randn(60, 4, generator=generator) + 2 * labels[:, None] - 1
        if name == "train":
            labels[:20] = 1 - labels[:20]
        return inputs, labels


def blobs(**members):
    return type("Changed", (Blobs,), members)()


def trained(task, method="bome", steps=1, seed=0, **settings):
    learner = task.learner(Pack([task.configure(method, settings)], seed=seed))
    for _ in range(steps):
        learner.advance()
    return learner


def pretrained_backbone(task):
    backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    backbone(3 * torch.randn(50, 4))
    return nn.Sequential(backbone, nn.Linear(4, 2))


def transformer(task):
    layer = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), layer, nn.Flatten(), nn.Linear(4, 2))


def tied(task):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


@pytest.mark.parametrize("network", [Blobs.network, pretrained_backbone, transformer, tied])
def test_networks_keep_the_contract_and_predict_as_scored(network):
    task = blobs(network=network)
    check_task(task, "soba")
    learner, (inputs, labels) = trained(task, "soba", 2), task.split("test", 0)
    outputs = task.predictor(learner, 0).module(inputs)
    scores = {name: score.item() for name, score in task.test(learner).items()}
    expected = {
        "loss": nn.functional.cross_entropy(outputs, labels),
        "accuracy": (outputs.argmax(1) == labels).float().mean(),
    }
    assert scores == pytest.approx({name: value.item() for name, value in expected.items()}, abs=1e-5)


def test_frozen_parameters_are_not_in_theta():
    assert trained(blobs(network=pretrained_backbone), steps=0).state.theta.shape == (1, 10)


def test_minibatches_learn_to_distrust_the_flipped_rows():
    learner = trained(Blobs(), "amigo", 60, batch_size=20, inner_steps=2, solver_steps=2, outer_lr=3)
    v = learner.state.v[0]
    assert v[:20].mean() < 0.2 and v[20:].mean() > 0.7 and v.min() == 0 and v.max() == 1
    assert learner.meter.mixed == 60 * 20


def test_the_seed_sets_the_start_and_leaves_the_global_generator():
    before = torch.get_rng_state()
    first, again, other = (trained(Blobs(), steps=0, seed=seed).state.theta for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_a_search_never_asks_for_test():
    asked = set()
    task = blobs(split=lambda self, name, seed: asked.add(name) or Blobs.split(self, name, seed))
    task.prepare()
    task.validate(trained(task))
    assert asked == {"train", "val1", "val2"}


def test_regression_has_no_accuracy():
    task = blobs(
        network=lambda self: nn.Linear(4, 1), losses=lambda self, outputs, y: (outputs[:, 0] - y) ** 2
    )
    assert task.validate(trained(task)).keys() == {"val2_loss"}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"network": lambda self: nn.Sequential(nn.BatchNorm1d(4))}, "BatchNorm layer '0'.*GroupNorm"),
        ({"network": lambda self: nn.BatchNorm1d(4, track_running_stats=False)}, "no trained statistics"),
        ({"network": lambda self: nn.Tanh()}, "Tanh has no parameter"),
        ({"split": lambda self, name, seed: (torch.ones(3, 4), torch.ones(2))}, "3 inputs and 2 targets"),
        ({"network": lambda self: nn.Linear(5, 2)}, "raised RuntimeError: mat1 and mat2"),
        ({"losses": lambda self, outputs, targets: outputs.mean()}, "one loss for each of 60 rows"),
    ],
)
def test_mistakes_are_refused_before_work_starts(members, message):
    with pytest.raises(UsageError, match=message):
        blobs(**members).prepare()


def test_an_inner_objective_of_the_wrong_shape_is_named():
    with pytest.raises(ObjectiveError, match="`inner` must return a scalar"):
        blobs(inner=lambda self, v, parameters, losses, rows: losses).prepare()


@dataclass(frozen=True)
class Misspelt(Blobs):
    shared_defaults: ClassVar = {"outer_rl": 1.0}


@pytest.mark.parametrize(
    ("task", "rule"),
    [
        (Misspelt(), "Did you mean 'outer_lr'"),
        (blobs(criterion="val2_auc"), "with 'val2_auc' among them"),
        (blobs(validate=lambda self, learner: {"val2_loss": torch.zeros(())}), r"shape \(\), not \(3,\)"),
        (blobs(validate=lambda self, learner: {"val2_loss": torch.rand(3)}), "randomness from the seed"),
        (
            blobs(validate=lambda self, learner: dict.fromkeys(["val2_loss", "test_loss"], torch.ones(3))),
            "keep test out",
        ),
        (blobs(details=lambda self, learner, row: {"v": learner.state.v}), "not JSON serializable"),
    ],
)
def test_a_broken_task_is_told_the_rule(task, rule):
    with pytest.raises(AssertionError, match=rule):
        check_task(task, "soba")
