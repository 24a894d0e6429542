import random

import pytest
import torch

from bisweep.tasks import TASKS
from bisweep.tasks.cache import cached

TINY = {
    "representation-mnist": {"rows": 32, "val2_rows": 20, "step_rows": 8},
    "fewshot-omniglot": {"width": 4, "ways": 3, "episodes": 6, "val2_episodes": 2, "test_episodes": 2},
    "weightnet-fashion": {"rows": 100, "val2_rows": 20, "width": 2, "step_rows": 8},
    "reweighting-lm": {
        "width": 8,
        "context": 4,
        "windows": 16,
        "scored_windows": 8,
        "pretraining": 3,
        "step_rows": 8,
    },
    "distillation-mnist": {"rows": 200, "val2_rows": 100, "step_rows": 32},
}


def bars(rows):
    """Noise, with a bright bar whose place gives the class."""
    labels, images = torch.arange(rows) % 10, torch.randint(128, (rows, 28, 28), dtype=torch.uint8)
    images[torch.arange(rows), 2 * labels + 4] = 255
    return images.flatten(1), labels


def characters(count):
    shapes = torch.rand(count, 1, 28, 28) < 0.3
    return ((shapes ^ (torch.rand(count, 20, 28, 28) < 0.05)) * 255).byte(), torch.arange(count) // 4


def topics(seed):
    words = {"sci.space": ["orbit", "moon", "rocket"], "rec.sport.hockey": ["PUCK", "GOAL", "ICE"]}
    return {topic: " ".join(random.Random(seed).choices(own, k=400)) for topic, own in words.items()}


@pytest.fixture(scope="session")
def invented_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("invented")
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.setenv("BISWEEP_DATA", str(folder))
        torch.manual_seed(0)
        for name, contents in {
            **dict.fromkeys(("mnist-train", "fashionmnist-train"), bars(5300)),
            **dict.fromkeys(("mnist-test", "fashionmnist-test"), bars(20)),
            "omniglot-background": characters(24),
            "omniglot-evaluation": characters(8),
            "20news-texts-train": topics(0),
            "20news-texts-test": topics(1),
        }.items():
            cached(name, lambda contents=contents: contents)
    return folder


@pytest.fixture
def tiny(invented_data, monkeypatch, offline):
    """Builds a task at a token size, on invented data."""
    monkeypatch.setenv("BISWEEP_DATA", str(invented_data))
    yield lambda name, **settings: TASKS[name].create(TINY[name] | settings)
    from bisweep.tasks.modules.cache import forget

    forget()


@pytest.fixture(params=TINY)
def each_task(request, tiny):
    return tiny(request.param)
