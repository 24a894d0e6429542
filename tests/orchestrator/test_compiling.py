"""`--compile`: what `auto` chooses, that a folder keeps its choice, and that no clock counts compiling."""

import json
import time
from pathlib import Path

import pytest

from bisweep.errors import UsageError
from bisweep.orchestrator import Results, run, sweep
from bisweep.orchestrator.cli.parser import main
from bisweep.orchestrator.commands import compiling
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.training.setup import CPU
from bisweep.orchestrator.training.stopwatch import Stopwatch
from bisweep.tasks.base import Replaying
from bisweep.tasks.modules.cache import forget
from bisweep.tasks.tracing import backends

PLUGIN = """
from dataclasses import dataclass
import torch
from torch import nn
from bisweep.tasks import TASKS, ModuleTask

@TASKS.register("line")
@dataclass(frozen=True)
class Line(ModuleTask):
    peeks: bool = False

    def modules(self):
        return nn.ParameterDict({"w": torch.zeros(1)}), nn.Linear(2, 1)

    def dataset(self, split, seed):
        return torch.utils.data.TensorDataset(torch.arange(200.0).view(100, 2).sin())

    def inner(self, v, theta, batch):
        loss = (theta(batch[0]) - v["w"]).square().mean()
        return loss * 2 if self.peeks and loss > 1e9 else loss

    def outer(self, v, theta, batch):
        return (theta(batch[0]) - 1).square().mean()
"""
FILE = {"plugins": ["line.py"]}
SMALL = FILE | {"methods": ["soba"], "space": "auto", "trials": 2, "seeds": 0, "out": "out"}


@pytest.fixture(autouse=True)
def line(trained, monkeypatch):
    Path("line.py").write_text(PLUGIN)
    monkeypatch.setattr(compiling, "compiler", lambda: "c++")
    monkeypatch.setattr(backends, "compiled", backends.interpreted)


@pytest.mark.parametrize(
    ("task", "options", "expected"),
    [
        ("line", {"steps": 20}, None),
        ("line", {"steps": 1000}, Replaying()),
        ("line", {"steps": 100_000}, Replaying(compiled=True)),
        ("line", {"steps": 100_000, "workers": 64}, Replaying()),
        ("line", {"cost": 1000}, Replaying()),
        ("line", {"seconds": 10}, Replaying()),
        ("line", {"steps": 100_000, "compile": "never"}, None),
        ("line", {"steps": 1, "compile": "always"}, Replaying(compiled=True, selective=False)),
        ("cleaning-digits", {"cost": 100}, None),
    ],
)
def test_auto_goes_by_the_planned_work(task, options, expected):
    asked = SMALL | {"trials": 64, "workers": 1} | options
    assert compiling.choose_for(make_plan(task, Options(**asked))).replaying == expected


def test_a_dry_run_says_why_a_step_is_not_compiled(capsys, monkeypatch):
    def said(flags):
        assert main(f"sweep line --plugin line.py --methods soba --trials 1 --dry-run {flags}".split()) == 0
        return capsys.readouterr().out

    monkeypatch.setattr("bisweep.orchestrator.commands.estimate.MEASURED_SECONDS", 0)
    assert "Not compiled: the runs are too short" in said("--space auto --steps 5")
    found = json.loads(said("--space auto --steps 5 --compile always --set task.peeks=true --json"))
    assert found["compile"]["steps"] == "compiled"
    assert "Line's `inner` runs plainly, since it reads a tensor's value" in found["compile"]["reasons"][0]
    monkeypatch.setattr(compiling, "compiler", lambda: None)
    assert "Not compiled: there is no C++ compiler" in said("--space auto --steps 5 --compile always")


def test_a_folder_goes_on_as_it_began():
    first = sweep("line", **SMALL, steps=5, compile="always")
    assert all(trial["status"] == "finished" for trial in first["trials"])
    sweep("line", **SMALL | {"methods": ["soba", "bome"]}, steps=5)
    assert Results("out").spec.replaying == {"compiled": True, "selective": False}
    changed = sweep("line", **SMALL | {"methods": ["soba", "bome"]}, steps=5, compile="never")
    assert any("seconds cannot be compared" in warning for warning in changed["warnings"])


def test_methods_that_are_compared_in_seconds_run_the_same_way():
    sweep("line", **SMALL, seconds=0.01, compile="always")
    with pytest.raises(UsageError, match="--compile never, and its budget is time"):
        sweep("line", **SMALL | {"methods": ["soba", "bome"]}, seconds=0.01, compile="never")


def test_neither_the_clock_nor_the_watchdog_counts_compiling(monkeypatch):
    waits = [2.2]

    def slowly(trace):
        if waits:
            time.sleep(waits.pop())
        return backends.interpreted(trace)

    monkeypatch.setattr(backends, "compiled", slowly)
    plain = run("line", "soba", steps=3, compile="never", **FILE)
    forget()
    stopwatch, started = Stopwatch(CPU), time.perf_counter()
    trial = run("line", "soba", steps=3, compile="always", stall_seconds=1, **FILE)
    assert not waits and time.perf_counter() - started - stopwatch.elapsed() > 2.19
    assert trial["status"] == "finished" and trial["metrics"] == pytest.approx(plain["metrics"])
