"""A model that cannot run on a CPU, such as one with a fused kernel of its own."""

from dataclasses import dataclass, replace

import pytest
import torch

from bisweep.errors import NeedsGpu, ObjectiveError
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.planning.preflight import drop_unsupported_methods
from bisweep.tasks import TASKS
from bisweep.tasks.base import CPU

# Not an `assert` of this file, to which pytest would give a message.
ASSERTS = "def fail(x):\n    assert x.is_cuda\n"
FAULTS = [
    ASSERTS,
    "def fail(x):\n    raise NotImplementedError(\"Could not run with arguments from the 'CPU' backend\")",
    "def fail(x):\n    raise ValueError('Pointer argument (at 0) cannot be accessed from Triton')",
]


@pytest.fixture
def fused(weighted, registries, tmp_path):
    """Registers the task `fused`. Given a GPU, it still computes on the CPU, but does not fail."""

    def register(source=ASSERTS, slope=1):
        (path := tmp_path / "kernel.py").write_text(source)
        exec(compile(source, path, "exec"), kernel := {})
        devices, fail = [CPU], kernel["fail"]

        @TASKS.register("fused")
        @dataclass(frozen=True)
        class Fused(weighted):
            def learner(self, pack):
                devices.append(pack.device)
                return super().learner(replace(pack, device=CPU))

            def inner(self, v, theta, batch):
                if devices[-1] == CPU:
                    fail(batch[0])
                loss = super().inner(v, theta, batch)
                return slope * loss + (1 - slope) * loss.detach()

        return Fused()

    return register


def tried_out(**options):
    return drop_unsupported_methods(make_plan("fused", Options(methods=["itd"], **options)), False)[1]


@pytest.mark.parametrize("source", FAULTS, ids=["assert", "dispatcher", "triton"])
def test_it_is_checked_on_the_gpu(fused, monkeypatch, source):
    fused(source)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert tried_out() == []


def test_a_wrong_gradient_is_still_refused(fused, monkeypatch):
    fused(slope=2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(ObjectiveError, match="differs from finite differences"):
        tried_out()


def test_without_a_gpu_it_goes_on_only_where_a_cluster_may_have_one(fused, monkeypatch):
    task = fused()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (warning,) = tried_out(address="auto")
    assert "have not been checked" in warning
    assert task.pack_size(task.configure("itd"), "cuda") == 1 and task.memory(task.configure("itd"), 1) == 0
    for options in ({}, {"address": "auto", "device": "cpu"}):
        with pytest.raises(NeedsGpu, match="`inner`"):
            tried_out(**options)


def test_any_other_error_is_refused_on_a_cluster_too(fused):
    fused("def fail(x):\n    wieghts")
    with pytest.raises(ObjectiveError, match="wieghts"):
        tried_out(address="auto")


def test_on_a_real_gpu_it_passes_the_checks(made, weighted, cuda):
    def inner(task, v, theta, batch):
        assert batch[0].is_cuda
        return weighted.inner(task, v, theta, batch)

    task = made(inner=inner)
    found = task.preflight({"itd": task.configure("itd")})
    assert not found.refused and not found.warnings
