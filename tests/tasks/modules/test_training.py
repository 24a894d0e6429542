import io
import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from bisweep.methods import ObjectiveError
from bisweep.tasks import Baseline, Pack
from bisweep.tasks.modules import passes


class Augmented(Dataset):
    """Rows as dictionaries, with noise from all three global generators."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        inputs, label, _ = self.rows[index]
        noise = 0.1 * (torch.randn(16) + np.random.rand() + random.random())
        return {"x": inputs + noise, "y": label, "row": index, "process": os.getpid()}


@pytest.fixture
def augmented(made, weighted):
    def make(settings=None, seen=None):
        def unpacked(batch):
            (seen if seen is not None else []).append(batch)
            return batch["x"], batch["y"], batch["row"]

        return made(
            settings,
            dataset=lambda task, split, seed: Augmented(weighted.dataset(task, split, seed)),
            inner=lambda task, v, theta, batch: weighted.inner(task, v, theta, unpacked(batch)),
            outer=lambda task, v, theta, batch: weighted.outer(task, v, theta, unpacked(batch)),
        )

    return make


@pytest.mark.parametrize(("method", "settings"), [("bome", {}), ("mrbo", {"batch_size": 8})])
def test_dropout_and_augmentation_repeat_and_resume_exactly(method, settings, augmented, trained):
    task, file = augmented({"step_rows": 12}), io.BytesIO()
    before = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
    straight = trained(task, method, 4, **settings)
    torch.save(trained(task, method, 2, **settings).save(0), file)
    resumed = trained(task, method, 0, **settings)
    resumed.load([torch.load(io.BytesIO(file.getvalue()), weights_only=True)])
    resumed.advance()
    task.validate(resumed)
    resumed.advance()
    torch.testing.assert_close(resumed.save(0), straight.save(0), rtol=0, atol=0)
    assert task.validate(resumed) == task.validate(straight)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (np.random.get_state()[1].tolist(), random.getstate())


def test_g_is_one_function_within_a_step_and_another_in_the_next(made, trained):
    learner = trained(made(), steps=0)
    point = learner.state.v, learner.state.theta
    first, again = (learner.problem.inner.at(*point).value for _ in range(2))
    learner.advance()
    assert first == again != learner.problem.inner.at(*point).value


def test_step_rows_gives_a_full_batch_method_one_batch_a_step(augmented, trained):
    seen = []
    learner = trained(augmented({"step_rows": 6}, seen), "bome", 0)
    batches = []
    for _ in range(2):
        seen.clear()
        learner.advance()
        batches.append({(tuple(batch["row"].tolist()), batch["x"].sum().item()) for batch in seen})
    assert [len(drawn) for drawn in batches] == [2, 2] and not batches[0] & batches[1]  # f's and g's
    assert learner.meter.gradient == 2 * 4 * 6 and learner.rows_per_pass == 24


@pytest.mark.parametrize("method", ["aid_cg", "soba"])
def test_paired_rows_are_the_same_in_f_and_g(method, augmented, trained):
    seen = []
    task = augmented({"step_rows": 6}, seen)
    type(task).paired_rows = True
    learner = trained(task, method, 0)
    seen.clear()
    learner.advance()
    assert [len(rows) for rows in {tuple(batch["row"].tolist()) for batch in seen}] == [6]


@pytest.mark.parametrize(("method", "settings"), [("ttsa", {"batch_size": 8}), ("bome", {})])
def test_workers_read_every_batch_and_change_nothing(method, settings, augmented, trained):
    seen = []
    plain = trained(augmented({"chunk_rows": 12}), method, 3, **settings)
    task = augmented({"chunk_rows": 12, "loader_workers": 1}, seen)
    task.validate(trained(task, method, 1, **settings))  # a process measures a few rows itself, once
    learner = trained(task, method, 0, **settings)
    seen.clear()
    for _ in range(3):
        learner.advance()
    assert learner.task.validate(learner) == plain.task.validate(plain)
    torch.testing.assert_close(learner.save(0), plain.save(0), rtol=0, atol=0)
    assert os.getpid() not in {batch["process"][0].item() for batch in seen}


def test_a_minibatch_run_reads_only_its_batches(made, weighted, trained):
    class Endless(Dataset):
        reads = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            Endless.reads += 1
            return torch.randn(16, dtype=torch.float64), index % 3, index % 24

    task = made(
        dataset=lambda task, split, seed: Endless() if split == "train" else weighted().dataset(split, 0)
    )
    task.prepare()
    assert Endless.reads == 2048
    learner = trained(task, "soba", 0, batch_size=16)
    Endless.reads = 0
    learner.advance()
    assert Endless.reads == 16


@pytest.mark.parametrize("margin", [0.0, float("inf")], ids=["loop", "vmap"])
@pytest.mark.parametrize("method", ["itd", "bome"])
def test_a_pack_equals_its_configurations_alone(method, margin, made, trained, monkeypatch):
    monkeypatch.setattr(passes, "MARGIN", margin)
    task, rates = made(), (0.1, 0.05, 0.2)
    pack = trained(task, method, 2, rates=rates)
    assert set(pack.cache.passes["inner"].vectorises.values()) == {margin > 0}
    for row, rate in enumerate(rates):
        torch.testing.assert_close(pack.save(row), trained(task, method, 2, rates=[rate]).save(0))


def test_a_network_that_vmap_cannot_run_takes_the_loop(made, trained, monkeypatch):
    class Branching(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            return outputs if outputs.abs().max().item() < 100 else outputs / 100

    monkeypatch.setattr(passes, "MARGIN", float("inf"))
    task = made(network=lambda task: Branching(16, 3))
    pack = trained(task, rates=(0.1, 0.2))
    torch.testing.assert_close(pack.save(1), trained(task, rates=[0.2]).save(0))


def test_a_frozen_backbone_is_built_once_and_never_stored(made, trained):
    built = []

    def network(task):
        built.append(1)
        return nn.Sequential(nn.Linear(16, 500).requires_grad_(False), nn.Linear(500, 3, bias=False))

    task = made(network=network)
    learner = [trained(task, method, rates=(0.1, 0.2)) for method in ("bome", "itd")][-1]
    assert len(built) == 1 and learner.state.theta.shape == (2, 1500)
    shapes = {key: {name: x.shape for name, x in own.items()} for key, own in learner.learned(1).items()}
    assert shapes == {"v": {"weights": (24,)}, "theta": {"1.weight": (3, 500)}}


def test_bfloat16_runs_the_layers_and_not_the_state(made, weighted, trained):
    kinds = set()

    def modules(task):
        v, theta = (module.float() for module in weighted.modules(task))
        theta[0].register_forward_hook(lambda layer, inputs, outputs: kinds.add(outputs.dtype))
        return v, theta

    members = {"modules": modules, "features": lambda task, v, batch: (batch[0].float(), *batch[1:])}
    full = trained(made(**members), steps=2)
    kinds.clear()
    half = trained(made({"precision": "bfloat16"}, **members), steps=2)
    assert kinds == {torch.bfloat16} and half.state.theta.dtype == torch.float32
    torch.testing.assert_close(half.state.theta, full.state.theta, rtol=0, atol=0.01)


def test_the_projection_works_in_place(made, trained):
    learner = trained(made(project=lambda task, v: v.weights.clamp_(0, 1)), outer_lr=1e4, rates=(0.1, 0.2))
    assert (learner.state.v.min(), learner.state.v.max()) == (0, 1)
    with pytest.raises(ObjectiveError, match="in place"):
        trained(made(project=lambda task, v: v.weights.clamp(0, 1)))


def test_refit_gives_the_theta_that_is_scored_and_leaves_the_state(made, trained):
    def refit(task, v, theta):
        optimizer = torch.optim.Adam(theta.parameters(), lr=0.05)
        for _ in range(20):
            optimizer.zero_grad()
            task.outer(v, theta, task.dataset("val2", 0).tensors).backward()
            optimizer.step()
        return theta

    task, plain = made(refit=refit), made()
    learner = trained(task)
    theta = learner.state.theta.clone()
    assert task.validate(learner)["val2_loss"] < plain.validate(trained(plain))["val2_loss"] / 2
    assert torch.equal(learner.state.theta, theta)


def test_a_baseline_trains_theta_on_a_variant_or_on_f(made, weighted):
    def after_training(task, **settings):
        learner = task.learner(Pack([Baseline(inner_lr=0.1, batch_size=8, **settings)], final=True))
        learner.advance()
        assert (learner.state.v == 0.5).all() and learner.diagnostics().keys() == {"f", "g"}
        return learner.state.theta

    task = made(variant=lambda task, name: replace(task, chunk_rows=4))
    assert torch.equal(after_training(task, variant="small"), after_training(made({"chunk_rows": 4})))
    unread = made(inner=lambda task, v, theta, batch: weighted.inner(task, v, theta, batch) * torch.nan)
    assert torch.equal(after_training(unread, loss="outer"), after_training(task, loss="outer"))


def test_the_checksum_follows_the_data_and_never_opens_test(made, weighted, augmented):
    asked, change = set(), [0.0]

    def dataset(task, split, seed):
        asked.add(split)
        rows = weighted.dataset(task, split, seed)
        rows.tensors[0][17, 3] += change[0]
        return Augmented(rows)

    task = made(dataset=dataset)
    first, again = task.prepare(), task.prepare()
    change[0] = 1e-3
    assert first == again != task.prepare() and asked == {"train", "val1", "val2"}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, inputs):
        return self.head(self.layer(inputs.view(-1, 4, 4))[0][:, -1])


def attending():
    layer = nn.TransformerEncoderLayer(8, 1, 8, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 8)), layer, nn.Flatten(), nn.Linear(16, 3))


def convolving():
    """Three channels leave every later parameter at an odd place in θ."""
    layers = nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 8, 3, padding=1)
    pooling = nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    network = nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *layers, *pooling, nn.Linear(32, 3))
    return network.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("method", ["aid_fp", "bome", "soba"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("build", [Recurrent, attending, convolving])
def test_cuda_has_the_derivatives_of_the_cpu(build, precision, method, made, weighted, check_on_cuda):
    task = made(
        {"precision": precision},
        network=lambda task: build(),
        modules=lambda task: [module.float() for module in weighted.modules(task)],
        features=lambda task, v, batch: (batch[0].float(), *batch[1:]),
    )
    rows = [task.configure(method, {"inner_lr": rate}) for rate in (0.01, 0.02)]
    check_on_cuda(task, rows, tolerance=0.02 if precision == "float32" else None)


@pytest.mark.parametrize("method", ["bome", "mrbo"])
@pytest.mark.parametrize("workers", [0, 1])
def test_dropout_and_augmentation_resume_exactly_on_cuda(method, workers, augmented, check_on_cuda):
    task = augmented({"step_rows": 12, "loader_workers": workers})
    check_on_cuda(task, [task.configure(method)] * 2, tolerance=None)
