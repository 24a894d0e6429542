"""One pack on one worker: checkpoints, splitting, and what it costs in memory."""

import gc
from dataclasses import dataclass, replace

import pytest
import torch

from bisweep.errors import SweepStopped
from bisweep.methods import METHODS
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.store.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training import jobs
from bisweep.orchestrator.training.devices import repeatably
from bisweep.orchestrator.training.jobs import Job, work
from bisweep.orchestrator.training.packing import Packer, Placement
from bisweep.orchestrator.training.setup import Setup
from bisweep.tasks import TASKS

TASK = TASKS["cleaning-digits"]()


def runs_of(method, count=4, role="search"):
    rates = [10.0 * (index + 1) for index in range(count)]
    return [Run(role, method, method, TASK.configure(method, {"outer_lr": rate}).values()) for rate in rates]


def finish(runs, setup, kinds=METHODS, until=1.0):
    runs = {run.key: replace(run) for run in runs}
    for news in work(Job(list(runs.values()), until), replace(setup, kinds=kinds)):
        for update in news:
            update.apply(runs[update.key])
    return list(runs.values())


@pytest.fixture
def setup(tmp_path):
    return Setup(
        TASK, METHODS, Budget(12), checkpoints=Checkpoints(*open_storage(str(tmp_path))), checkpoint_seconds=0
    )


@pytest.mark.parametrize("method", ["bome", "saba"])
def test_a_half_written_checkpoint_falls_back_to_the_one_before(setup, tmp_path, method):
    runs = runs_of(method)
    undisturbed = finish(runs, replace(setup, checkpoints=None))
    finish(runs, setup, until=0.5)
    newest = max((tmp_path / "checkpoints" / runs[1].key).iterdir())
    newest.write_bytes(newest.read_bytes()[:1000])

    steps = [setup.checkpoints.newest(run.key)["clock"]["steps"] for run in runs]
    assert steps == [6, 5, 6, 6]
    for resumed, expected in zip(finish(runs, setup), undisturbed, strict=True):
        assert resumed.metrics == pytest.approx(expected.metrics, rel=1e-3, abs=1e-6)
        assert resumed.oracle_calls == expected.oracle_calls


def test_storage_that_cannot_be_written_stops_the_sweep_and_fails_no_run(setup, tmp_path):
    (tmp_path / "checkpoints").write_text("in the way")
    with pytest.raises(SweepStopped, match="checkpoint"):
        finish(runs_of("bome"), setup)


def test_a_pack_that_runs_out_of_memory_is_split_and_retried(setup):
    @dataclass(frozen=True)
    class Hungry(METHODS["bome"]):
        def step(self, problem, state):
            if state.step == 5 and len(state.v) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().step(problem, state)

    runs = runs_of("bome", 7)
    split = finish(runs, setup, {"bome": Hungry})
    assert [run.status for run in split] == ["finished"] * 7
    for found, expected in zip(split, finish(runs, replace(setup, checkpoints=None)), strict=True):
        assert found.metrics == pytest.approx(expected.metrics, rel=1e-3, abs=1e-6)


@pytest.mark.filterwarnings("ignore:.*deterministic")
def test_a_pack_goes_on_whole_if_an_operation_has_no_deterministic_kernel(setup, monkeypatch):
    @dataclass(frozen=True)
    class Unordered(METHODS["bome"]):
        def step(self, problem, state):
            if state.step == 5:
                torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            taken.append((len(state.v), torch.is_deterministic_algorithms_warn_only_enabled()))
            return super().step(problem, state)

    taken = []
    monkeypatch.setattr(jobs, "repeatably", lambda _, train: repeatably(torch.device("cuda"), train))
    assert {run.status for run in finish(runs_of("bome"), setup, {"bome": Unordered})} == {"finished"}
    assert taken == [(4, False)] * 5 + [(4, True)] * 7


def test_a_row_that_raises_fails_alone_with_its_error(setup):
    @dataclass(frozen=True)
    class Fussy(METHODS["bome"]):
        def step(self, problem, state):
            if (self.outer_lr == 30).any():
                raise ZeroDivisionError("not thirty")
            return super().step(problem, state)

    runs = finish(runs_of("bome"), setup, {"bome": Fussy})
    assert [run.status for run in runs] == ["finished", "finished", "failed", "finished"]
    assert runs[2].stop_reason == "ZeroDivisionError: not thirty"
    assert "in step" in runs[2].error


def test_tensors_do_not_pile_up_with_the_steps(setup):
    counts = []
    slim = replace(setup, checkpoints=None, budget=Budget(120))
    gc.disable()  # so that a reference cycle counts as a leak
    try:
        for index, _ in enumerate(work(Job(runs_of("itd")), slim)):
            if index in (5, 25):
                counts.append(sum(type(held) is torch.Tensor for held in gc.get_objects()))
    finally:
        gc.enable()
    assert counts[1] <= counts[0]


def pack_sizes(runs, placement):
    return [len(job.runs) for job in Packer(TASK, METHODS, Budget(12), placement).cut(Job(runs))]


def test_packs_occupy_every_worker_and_share_their_integer_settings():
    runs = runs_of("bome", 20)
    assert pack_sizes(runs, Placement("cpu", 1, 2**32)) == [20]
    assert pack_sizes(runs, Placement("cpu", 2, 2**32)) == [10, 10]
    runs[0].settings["inner_steps"] += 1
    assert pack_sizes(runs, Placement("cpu", 1, 2**32)) == [1, 19]
    assert pack_sizes(runs_of("bome", 3, "final"), Placement("cpu", 1, 2**32)) == [1, 1, 1]


def test_packs_fit_the_gpus_memory_and_small_ones_share_it():
    runs = runs_of("bome", 40)
    needed = TASK.memory(TASK.configure("bome"), 10)
    tight = Packer(TASK, METHODS, Budget(12), Placement("cuda", 1, 1.3 * needed)).cut(Job(runs))
    assert max(len(job.runs) for job in tight) <= 10 and sum(len(job.runs) for job in tight) == 40
    assert {job.gpu_share for job in tight} == {1.0}
    (roomy,) = Packer(TASK, METHODS, Budget(12), Placement("cuda", 1, 2**34)).cut(Job(runs))
    assert roomy.gpu_share == 0.25
