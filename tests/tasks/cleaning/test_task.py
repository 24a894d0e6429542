import json
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from bisweep.methods import METHODS, UsageError
from bisweep.tasks import TASKS, Pack
from bisweep.tasks.cleaning.data import Split, Splits
from bisweep.tasks.cleaning.task import CleaningTask

DIGITS = TASKS["cleaning-digits"]()
BUILT_IN = [name for name in METHODS if METHODS[name].__module__.startswith("bisweep.")]


def trained(task, rows, steps, **pack):
    learner = task.learner(Pack(rows, **pack))
    for _ in range(steps):
        learner.advance()
    return learner


def as_set(*splits):
    return {bytes(row.tolist()) for split in splits for row in split.features}


def test_a_seed_changes_the_split_the_noise_and_the_start_but_not_the_test_rows():
    test = DIGITS.test_split()
    for seed in (0, 1):
        splits = DIGITS.splits(seed)
        parts = (splits.train, splits.validation1, splits.validation2, test)
        assert [len(part.labels) for part in parts] == [1000, 200, 200, 397]
        assert len(as_set(*parts)) == 1797
    assert as_set(DIGITS.splits(0).train) != as_set(DIGITS.splits(1).train)
    assert torch.equal(DIGITS.splits(1).train.labels, DIGITS.splits(1).train.labels)
    assert not torch.equal(DIGITS.start(0), DIGITS.start(1))


@pytest.mark.parametrize("noise", [0.0, 0.2, 1.0])
def test_noise_redraws_that_share_of_labels_from_all_classes(noise):
    splits = type(DIGITS)(noise=noise).prepared(0).splits
    wrong = (splits.train.labels != splits.true_labels).float().mean().item()
    assert wrong == pytest.approx(0.9 * noise, rel=0.06)
    assert torch.equal(splits.validation1.labels, DIGITS.splits(0).validation1.labels)


def test_noise_out_of_range_is_refused():
    with pytest.raises(UsageError, match="noise must be"):
        type(DIGITS)(noise=1.5)


@pytest.mark.parametrize("method", BUILT_IN)
def test_each_row_of_a_pack_equals_that_configuration_alone(method):
    rows = [DIGITS.configure(method, {"outer_lr": rate, "momentum": mu}) for rate, mu in ((3, 0.9), (10, 0))]
    wild = DIGITS.configure(method, {"theta_lr" if method == "bome" else "inner_lr": 1e38})
    pack = trained(DIGITS, [rows[0], wild, rows[1]], 4)
    assert pack.diverged().tolist() == [False, True, False]
    for place, row in zip((0, 2), rows, strict=True):
        alone = trained(DIGITS, [row], 4).state
        torch.testing.assert_close(pack.state.v[place], alone.v[0], rtol=0, atol=1e-4)
        torch.testing.assert_close(pack.state.theta[place], alone.theta[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("method", [name for name in BUILT_IN if name != "bsg1"])
def test_defaults_lower_the_loss_and_the_weights_of_wrong_rows(method):
    rows = [DIGITS.configure(method)]
    learner, splits = trained(DIGITS, rows, 40), DIGITS.splits(0)
    assert DIGITS.validate(learner)["val2_loss"] < DIGITS.validate(trained(DIGITS, rows, 0))["val2_loss"]
    wrong, v = splits.train.labels != splits.true_labels, learner.state.v[0]
    assert v[wrong].mean() < v[~wrong].mean() - 0.02
    assert v.min() >= 0 and v.max() <= 1


def test_the_predictor_takes_raw_pixels_and_earns_the_reported_scores():
    learner = trained(DIGITS, [DIGITS.configure("bome", {"outer_lr": rate}) for rate in (10, 1000)], 30)
    predictor = DIGITS.predictor(learner, 1)
    assert type(predictor.module) is torch.nn.Linear
    assert predictor.module(predictor.example).shape == (2, 10)
    for prefix, scores, split in (
        ("val2_", DIGITS.validate(learner), DIGITS.splits(0).validation2),
        ("", DIGITS.test(learner), DIGITS.test_split()),
    ):
        logits = predictor.module(split.features.float()).detach()
        torch.testing.assert_close(scores[f"{prefix}loss"][1], F.cross_entropy(logits, split.labels))
        assert scores[f"{prefix}accuracy"][1] == (logits.argmax(dim=1) == split.labels).double().mean()


def test_the_lowest_weighted_images_are_wrongly_labelled():
    details = DIGITS.details(trained(DIGITS, [DIGITS.configure("bome")], 100), 0)
    sheet = json.loads(json.dumps(details))["lowest_weighted"]
    images = torch.tensor(sheet["images"])
    assert images.shape == (40, 8, 8) and (images.min(), images.max()) == (0, 255)
    assert sum(given != true for given, true in zip(sheet["given"], sheet["true"], strict=True)) >= 38
    assert sheet["weights"] == sorted(sheet["weights"])


@pytest.mark.parametrize("name", ["no_cleaning", "validation_only", "clean_labels"])
def test_a_control_minimises_its_own_loss(name):
    learner = trained(DIGITS, [DIGITS.controls()[name]], 1)
    assert learner.length == 1 and DIGITS.details(learner, 0) == {}
    splits = DIGITS.splits(0)
    kept = {
        "no_cleaning": slice(None),
        "validation_only": slice(0),
        "clean_labels": splits.train.labels == splits.true_labels,
    }[name]
    pixels = splits.train.features.float()
    x = (torch.cat([pixels[kept], splits.validation1.features]) - pixels.mean()) / pixels.std()
    y = torch.cat([splits.train.labels[kept], splits.validation1.labels])
    theta = learner.state.theta.view(10, -1).clone().requires_grad_()
    (F.cross_entropy(F.pad(x, (0, 1), value=1.0) @ theta.T, y) + 0.001 * theta.square().sum()).backward()
    assert theta.grad.abs().max() < 2e-4


@dataclass(frozen=True)
class Table(CleaningTask):
    table: Splits

    def splits(self, seed):
        return self.table


def blobs(classes, width):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(300) % classes
    features = 3 * torch.eye(width)[labels] + torch.randn(300, width, generator=generator)
    labels[:40] = (labels[:40] + 1) % classes
    return Table(Splits(*map(Split, features.split([200, 50, 50]), labels.split([200, 50, 50])), classes))


@pytest.mark.parametrize(("classes", "width"), [(2, 2), (3, 17)])
def test_a_table_of_any_shape_is_a_small_subclass(classes, width):
    task = blobs(classes, width)
    learner = trained(task, [task.configure("bome")], 100)
    assert learner.state.v[0, :40].mean() < 0.2 < 0.5 < learner.state.v[0, 40:].mean()
    assert task.validate(learner)["val2_accuracy"] > 0.85
    assert task.test(learner) == {} and "clean_labels" not in task.controls()
    assert task.prepare() != blobs(classes, width + 1).prepare()


@pytest.mark.parametrize(
    ("method", "kind", "settings"),
    [
        ("bome", "LeanBome", {"outer_lr": 1000, "eta": 0.5, "inner_steps": 1}),
        ("bome", "LeanBome", {"outer_lr": 500, "eta": 0.9, "inner_steps": 3}),
        ("aid_cg", "LeanAidCg", {"outer_lr": 5, "inner_steps": 5}),
    ],
)
def test_the_benchmarks_baseline_takes_the_same_steps(method, kind, settings):
    baseline = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "lean_cleaning.py"))
    settings = {"momentum": 0.9, **settings}
    # In float64: BOME's gap is a difference of near-equal values, and processors round it differently.
    digits = DIGITS.splits(0)
    parts = (digits.train, digits.validation1, digits.validation2)
    task = Table(Splits(*(Split(part.features.double(), part.labels) for part in parts), digits.classes))
    lean = baseline[kind](baseline["load"](task), **settings)
    for _ in range(8):
        lean.step()
    ours = trained(task, [DIGITS.configure(method, settings)], 8)
    assert (lean.v - 0.5).abs().max() > 0.01
    torch.testing.assert_close(ours.state.v[0], lean.v, rtol=0, atol=1e-8)
    torch.testing.assert_close(ours.state.theta[0], lean.theta.flatten(), rtol=0, atol=1e-8)
    assert lean.validate() == pytest.approx({k: x.item() for k, x in task.validate(ours).items()})


@pytest.mark.parametrize("method", [*BUILT_IN, *DIGITS.controls()])
def test_cuda_equals_the_cpu(method, check_on_cuda):
    control = DIGITS.controls().get(method)
    rows = [control] if control else [DIGITS.configure(method, {"outer_lr": rate}) for rate in (3, 10)]
    check_on_cuda(DIGITS, rows)
    cpu, cuda = (trained(DIGITS, rows, 5, device=torch.device(name)) for name in ("cpu", "cuda"))
    for score in (DIGITS.validate, DIGITS.test):
        torch.testing.assert_close(score(cuda), score(cpu), rtol=1e-2, atol=0, check_device=False)
    if not control:
        torch.testing.assert_close(cuda.state.v.cpu(), cpu.state.v, rtol=0, atol=1e-3)
        torch.testing.assert_close(cuda.state.theta.cpu(), cpu.state.theta, rtol=0, atol=1e-4)


@pytest.mark.parametrize("method", ["bome", "soba", "saba", "stocbio", "vrbo"])
def test_cuda_equals_the_cpu_where_a_batch_touches_little_of_v(method, check_on_cuda, needs_data):
    task = needs_data(TASKS["cleaning-mnist"]())
    check_on_cuda(task, [task.configure(method, {"momentum": momentum}) for momentum in (0.0, 0.5, 0.9)])


@pytest.mark.slow
def test_bome_cleans_mnist(needs_data):
    task = needs_data(TASKS["cleaning-mnist"]())
    bome = task.configure("bome", {"inner_steps": 1, "outer_lr": 1000, "momentum": 0.9})
    learner = trained(task, [bome], 200)
    assert task.validate(learner)["val2_loss"] <= 0.43
    assert task.test(learner)["accuracy"] >= 0.90


def test_two_mnist_packs_of_any_method_fit_in_memory(needs_data):
    task = needs_data(TASKS["cleaning-mnist"]())
    heavy = [task.configure("itd", {"inner_steps": 20}), task.configure("saba", {"batch_size": 50})]
    for method in [*heavy, *map(task.configure, BUILT_IN)]:
        assert 0 < task.memory(method, task.pack_size(method, "cpu")) < 1.5 * 2**30
