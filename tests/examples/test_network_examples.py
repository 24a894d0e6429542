"""The examples made of modules, each run by the command in its first line."""

import runpy
import shlex
from pathlib import Path

import cloudpickle
import pytest
import torch

from bisweep.tasks import TASKS, Pack, Preflight
from bisweep.tasks.contract import check_task

CHECKOUT = Path(__file__).parents[2]
FILES = ("learned_features.py", "resnet_row_weights.py", "lora_sources.py")


def source(name):
    return (CHECKOUT / "examples" / name).read_text()


def needs_distilgpt2():
    pytest.importorskip("peft", reason="install the `huggingface` extra")
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"), str):
        pytest.skip("distilgpt2 has not been downloaded")


@pytest.fixture
def trial_of(command, registries, monkeypatch):
    def run(name, *more):
        monkeypatch.chdir(CHECKOUT)
        done = command(*shlex.split(source(name).splitlines()[0].strip('"'))[1:], *more, "--json")
        assert "warning:" not in done.stderr
        return done.json

    return run


@pytest.fixture
def task_of(registries):
    def load(name):
        before = set(TASKS)
        runpy.run_path(str(CHECKOUT / "examples" / name))
        (new,) = set(TASKS) - before
        return TASKS[new]

    return load


@pytest.mark.parametrize("name", FILES)
def test_it_is_short(name):
    assert len(source(name).splitlines()) < 60


def test_learned_features_keep_the_contract(task_of):
    check_task(task_of("learned_features.py")(width=4, step_rows=16), "soba")


@pytest.mark.slow
def test_learned_features_beat_random_ones(trial_of):
    learned, fixed = (trial_of(FILES[0], *more)["metrics"] for more in ([], ["--set", "outer_lr=0"]))
    assert learned["val2_accuracy"] > max(0.9, fixed["val2_accuracy"] + 0.05)


@pytest.mark.slow
def test_resnet_passes_its_checks_and_trains(trial_of):
    trial = trial_of("resnet_row_weights.py", "--steps", "2")
    assert (trial["status"], trial["steps"]) == ("finished", 2)


@pytest.mark.slow
def test_lora_prefers_the_real_sentences_and_stores_no_frozen_weight(task_of):
    needs_distilgpt2()
    task = task_of("lora_sources.py")()
    method = task.configure("scalebio")
    task.prepare()
    assert task.preflight({"scalebio": method}) == Preflight({}, [])
    learner = task.learner(Pack([method]))
    before = task.validate(learner)["val2_loss"]
    for _ in range(8):
        learner.advance()
    real, shuffled = learner.state.v[0]
    assert task.validate(learner)["val2_loss"] < before and real > shuffled

    predictor = task.predictor(learner, 0)
    pickled = cloudpickle.dumps(predictor)
    assert len(pickled) < 2**20  # distilgpt2 has 312 MiB
    with learner.modules(0) as (_, theta):
        expected = theta(**predictor.example).logits
        torch.testing.assert_close(cloudpickle.loads(pickled).module(predictor.example), expected)


@pytest.mark.parametrize("name", FILES)
def test_it_trains_on_cuda(name, trial_of, cuda):
    if name == "lora_sources.py":
        needs_distilgpt2()
    trial = trial_of(name, "--steps", "2", "--device", "cuda")
    assert (trial["status"], trial["steps"]) == ("finished", 2)
