import shutil
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from bisweep.methods import METHODS, UsageError
from bisweep.tasks import TASKS, DataError, Pack
from bisweep.tasks.base import try_out
from bisweep.tasks.contract import check_task
from bisweep.tasks.modules.batches import Reader
from bisweep.tasks.networks import omniglot
from bisweep.tasks.networks.heads import fit_heads


def trained(task, method, steps, **settings):
    learner = task.learner(Pack([task.configure(method, settings)]))
    for _ in range(steps):
        learner.advance()
    return learner


def tensors(task, split, seed=0):
    return Reader(task, seed).dataset(split).tensors


def test_it_keeps_the_contract_of_a_task(each_task):
    check_task(each_task, "aid_fp", steps=1)


@pytest.mark.slow
def test_its_derivatives_are_right_and_its_model_can_be_saved(each_task):
    found = try_out(each_task, {"soba": each_task.configure("soba")})
    assert not found.refused and not found.warnings


@pytest.mark.slow
def test_every_method_moves_v(each_task):
    for name, method in METHODS.items():
        if method.__module__.startswith("bisweep."):
            short = dict.fromkeys({"inner_steps", "solver_steps"} & method.specs().keys(), 1)
            if name == "bome":  # its v rests while f's own gradient closes the gap at the rate η
                short["eta"] = 2.0
            learner = trained(each_task, name, 3, **short)
            assert not learner.diverged().any(), name
            assert not learner.state.v[0].equal(learner.cache.networks.start()[0]), name


def test_it_retrains_with_the_same_v_and_from_a_recipe_alone(each_task):
    recipe = replace(each_task.retraining()[0], passes=0.5)
    learner, unlearned = trained(each_task, "soba", 1), each_task.learner(Pack([recipe] * 2))
    for given in (learner, unlearned):
        retrained = each_task.retrained(given, recipe)
        assert retrained.state.v.equal(given.state.v) and retrained.meter.total
        assert each_task.validate(retrained)["val2_loss"].isfinite().all()
        assert not any(name.startswith("weight_") for name in each_task.validate(retrained))


@pytest.mark.parametrize("name", ["distillation-mnist", "fewshot-omniglot"])
def test_a_score_of_v_alone_is_also_the_retrained_one(name, tiny):
    task = tiny(name)
    learner = trained(task, "bome", 2)
    assert task.validate(task.retrained(learner, *task.retraining())) == task.validate(learner)


def test_the_retrained_classifier_of_features_minimises_g(tiny):
    task = tiny("representation-mnist")
    retrained = task.retrained(trained(task, "soba", 1), *task.retraining())
    state, g = retrained.state, retrained.unmetered.inner
    start, end = (g.at(state.v, theta).grad_theta.norm() for theta in (0 * state.theta, state.theta))
    assert end < start / 300


def test_no_seed_changes_test(each_task):
    assert all(map(torch.equal, tensors(each_task, "test", 0), tensors(each_task, "test", 1)))


@pytest.mark.parametrize(
    ("name", "sealed"), [("representation-mnist", "mnist-test"), ("fewshot-omniglot", "omniglot-evaluation")]
)
def test_a_search_runs_with_test_absent(tiny, invented_data, tmp_path, monkeypatch, name, sealed):
    shutil.copytree(invented_data, tmp_path / "data", ignore=shutil.ignore_patterns(f"{sealed}*"))
    monkeypatch.setenv("BISWEEP_DATA", str(tmp_path / "data"))
    task = tiny(name)
    task.prepare()
    learner = trained(task, "soba", 1)
    assert task.validate(learner)["val2_loss"].isfinite()
    with pytest.raises(DataError, match="could not be downloaded"):
        task.test(learner)


@pytest.mark.parametrize("name", ["representation-mnist", "weightnet-fashion", "fewshot-omniglot"])
def test_validation_2_shares_no_image_with_training(tiny, name):
    train, val1, val2 = (
        {image.numpy().tobytes() for image in tensors(tiny(name), split)[0].reshape(-1, 784)}
        for split in ("train", "val1", "val2")
    )
    assert not val2 & (train | val1)


def test_an_episode_has_other_drawings_of_the_same_characters_as_its_queries():
    numbered = torch.arange(30 * 20).view(30, 20, 1, 1)
    support, queries = (
        omniglot.episodes(numbered, 50, 5, part, 3)[..., 0, 0] for part in (slice(2), slice(2, 5))
    )
    both = torch.cat([support, queries], dim=1)
    assert (both // 20).equal((both[:, :5] // 20).repeat(1, 5))
    assert all(len(drawn.unique()) == 25 and len((drawn // 20).unique()) == 5 for drawn in both)


def test_an_episode_cannot_ask_for_more_drawings_than_there_are(tiny):
    with pytest.raises(UsageError, match="at most 20"):
        tiny("fewshot-omniglot", shots=15, queries=6)


def test_new_heads_minimise_g():
    features, labels = torch.randn(3, 10, 6, generator=torch.Generator().manual_seed(0)), torch.arange(10) % 5
    heads = fit_heads(features, labels, 5, 0.1).requires_grad_()
    g = 3 * cross_entropy((features @ heads).flatten(0, 1), labels.repeat(3)) + 0.05 * heads.square().sum()
    assert torch.autograd.grad(g, heads)[0].abs().max() < 1e-5


def test_noise_and_the_long_tail_reach_train_alone(tiny):
    def wrong(task, split):
        images, labels = tensors(task, split)
        return (images[torch.arange(len(labels)), 2 * labels + 4, 0] < 255).float().mean()

    noisy = tiny("weightnet-fashion")
    assert [wrong(noisy, split) for split in ("train", "val1", "val2")] == pytest.approx([0.4, 0, 0])
    counts = tensors(tiny("weightnet-fashion", noise=0.0, imbalance=10.0, rows=4000), "train")[1].bincount()
    assert 7 < counts[0] / counts[9] < 14


def test_distilled_images_teach_a_new_classifier_and_the_control_has_real_ones(tiny):
    task = tiny("distillation-mnist")
    assert task.validate(trained(task, "aid_cg", 0))["val2_accuracy"] < 0.4
    assert task.validate(trained(task, "bome", 40))["val2_accuracy"] > 0.9
    real = task.learner(Pack([task.controls()["real_images"]])).learned(0)["v"]["images"]
    assert real.mean(2).argmax(1).tolist() == list(range(4, 24, 2))


def test_the_corrupted_source_loses_its_weight(tiny):
    task = tiny("reweighting-lm", sources="sci.space,corrupted", windows=64)
    scores = task.validate(trained(task, "scalebio", 25, outer_lr=0.3, inner_lr=0.03))
    assert scores["weight_corrupted"] < 0.05 and scores["weight_sci.space"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bome", "itd"])
def test_at_its_defaults_the_corrupted_source_gets_the_least_weight(method, needs_data):
    task = needs_data(TASKS["reweighting-lm"]())
    scores = task.validate(trained(task, method, 40))
    assert (
        scores["weight_corrupted"] < 0.2 < min(scores["weight_sci.space"], scores["weight_rec.sport.hockey"])
    )


@pytest.mark.parametrize("method", ["aid_cg", "bome", "itd", "saba", "sama", "scalebio", "soba"])
def test_cuda_equals_the_cpu(each_task, method, check_on_cuda):
    short = dict.fromkeys({"inner_steps", "solver_steps"} & METHODS[method].specs().keys(), 2)
    check_on_cuda(each_task, [each_task.configure(method, short)] * 2, tolerance=0.05)


def test_its_controls_run_on_cuda(each_task, check_on_cuda):
    for control in each_task.controls().values():
        check_on_cuda(each_task, [control], tolerance=0.05)
