"""The seconds and the memory that a final run reports."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from bisweep import pauses
from bisweep.methods import METHODS
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.store.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training.jobs import Job, work
from bisweep.orchestrator.training.setup import Setup
from bisweep.tasks import TASKS


@pytest.fixture
def final(tmp_path):
    def train(task, name, budget, kind=None, role="final", **settings):
        kinds = {name: kind or TASKS[task].method(name)}
        setup = Setup(TASKS[task](), kinds, budget, checkpoints=Checkpoints(*open_storage(str(tmp_path))))
        run = Run(role, name, name, kinds[name].create(settings).values())
        for news in work(Job([run]), setup):
            for update in news:
                update.apply(run)
        assert run.status == "finished", run.error
        return run

    return train


@pytest.mark.parametrize(("budget", "role"), [(Budget(8), "final"), (Budget.parse("8 seconds"), "search")])
def test_seconds_leave_out_warming_up_and_waiting_for_a_core(final, monkeypatch, budget, role):
    machine = SimpleNamespace(now=0.0, queued=0.0, is_warm=False)
    monkeypatch.setattr(pauses, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(pauses, "queued", lambda: machine.queued)

    @dataclass(frozen=True)
    class Crowded(METHODS["bome"]):
        def step(self, problem, state):
            machine.now += 1 + 3 + (0 if machine.is_warm else 100)
            machine.queued += 3
            machine.is_warm = True
            return super().step(problem, state)

    run = final("cleaning-digits", "crowded", budget, Crowded, role)
    assert (run.steps, run.seconds) == (8, 8.0)


def test_memory_is_the_runs_own_peak(final):
    @dataclass(frozen=True)
    class Growing(METHODS["bome"]):
        def step(self, problem, state):
            torch.ones(state.step * 10**6)
            return super().step(problem, state)

    growing = final("cleaning-digits", "growing", Budget(10), Growing).peak_memory
    plain = final("cleaning-digits", "bome", Budget(10)).peak_memory
    assert 0 < plain < 10**6 and growing == pytest.approx(4 * 10**7, abs=plain)


def test_unrolling_takes_memory_for_each_inner_step(final):
    short, long = (final("cleaning-digits", "itd", Budget(1), inner_steps=n).peak_memory for n in (5, 50))
    assert long > 4 * short
