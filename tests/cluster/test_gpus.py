"""Machines with GPUs, stood in for: Ray is told of them, and torch's answers are made up."""

import json
import math
from contextlib import closing
from types import SimpleNamespace

import pytest
import ray
import torch

from bisweep.errors import UsageError
from bisweep.orchestrator import Results
from bisweep.orchestrator.execution import ray_cluster as clusters
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.criterion import Criterion
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.model.run import Run, Update
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.training import devices as machine
from bisweep.orchestrator.training.failures import from_exception
from bisweep.orchestrator.training.jobs import Job
from bisweep.orchestrator.training.packing import Packer, Placement
from bisweep.tasks import TASKS

from .sweeps import grid

GIB = 2**30
CUDA = torch.device("cuda")
LARGE = SimpleNamespace(gains_from_gpu=lambda: True)


@pytest.fixture
def placed(monkeypatch):
    """`find_placement` on a node of 12 cores, where the probe gives `found`."""

    def place(gpus, found, task=LARGE, /, **options):
        resources = {"CPU": 12.0, "memory": 12.0 * GIB} | ({"GPU": float(gpus)} if gpus else {})
        monkeypatch.setattr(ray, "nodes", lambda: [{"Resources": resources}])
        monkeypatch.setattr(ray, "cluster_resources", lambda: resources)
        monkeypatch.setattr(clusters, "_probe_a_gpu", lambda: found)
        return clusters.find_placement(Options(address="auto", **options), task)

    return place


def packs(placement, count):
    task = TASKS["cleaning-digits"]()
    methods = [task.configure("bome", {"outer_lr": 1.0 + index}) for index in range(count)]
    runs = [Run("search", "bome", "bome", method.values(), 0) for method in methods]
    return Packer(task, task.methods(), Budget(1), placement).cut(Job(runs))


def test_a_gpu_that_torch_cannot_use_is_not_asked_for(placed, capsys):
    placement = placed(1, "torch finds no CUDA device")
    assert placement == Placement("cpu", 12, GIB)
    assert [job.gpu_share for job in packs(placement, 48)] == [0] * 12
    assert "warning: the GPU is left unused, since torch finds no CUDA device" in capsys.readouterr().err
    with pytest.raises(UsageError, match="--device cuda: torch finds no CUDA device"):
        placed(1, "torch finds no CUDA device", device="cuda")


@pytest.mark.parametrize("name", ["toy-minimax", "cleaning-digits"])
def test_a_small_task_stays_on_cores_unless_told(placed, monkeypatch, name):
    task = TASKS[name]()
    assert placed(1, GIB, task).device_type == "cpu"
    assert placed(1, GIB, task, device="cuda").device_type == "cuda"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(machine, "probe_gpu", lambda: GIB)
    assert [machine.local_device("auto", each).type for each in (task, LARGE)] == ["cpu", "cuda"]


@pytest.mark.parametrize(("gpus", "options"), [(4, {}), (1, {"gpus": 4}), (0, {"gpus": 4})])
def test_packs_are_cut_for_the_gpus_that_there_are_or_can_be(placed, gpus, options):
    placement = placed(gpus, 24 * GIB, **options)
    jobs = packs(placement, 30)
    assert [len(job.runs) for job in jobs] == [7, 8, 7, 8]
    assert {placement.gpu_share(job.gpu_share, len(jobs)) for job in jobs} == {1}


@pytest.mark.parametrize(
    ("gpus", "cores", "waiting", "share"),
    [(1, 8, 2, 0.25), (4, 32, 8, 1), (4, 32, 16, 0.5), (4, 32, 32, 0.25), (4, 8, 99, 0.5), (4, 4, 99, 1)],
)
def test_gpus_are_shared_only_if_all_stay_full(gpus, cores, waiting, share):
    placement = Placement("cuda", gpus, GIB, cores)
    assert placement.gpu_share(0.25, waiting) == share
    assert placement.gpu_share(1.0, waiting) == 1


def test_the_users_share_is_kept_and_packs_fit_it(placed):
    task = TASKS["cleaning-digits"]()
    placement = placed(4, 10 * task.memory(task.configure("bome"), 5), gpu_share=0.1)
    jobs = packs(placement, 40)
    assert {placement.gpu_share(job.gpu_share, len(jobs)) for job in jobs} == {0.1}
    assert max(len(job.runs) for job in jobs) < 5


def test_a_run_that_lacks_memory_on_a_shared_gpu_gets_a_whole_one_before_it_fails(tmp_path):
    task = TASKS["toy-minimax"]()
    with closing(Ledger(tmp_path)) as ledger:
        (run,) = ledger.add([Run("search", "bome", "bome", task.configure("bome").values(), 0)])
        packer = Packer(task, task.methods(), Budget(1), Placement("cuda", 1, GIB))
        queue, shares = JobQueue(iter([[iter([Job([run])])]]), ledger, None, Criterion(task.criterion)), []
        queue.start(packer)
        while job := queue.take():
            shares.append(queue.gpu_share(job))
            queue.record(job, [Update(run.key, from_exception(torch.OutOfMemoryError("CUDA out of memory")))])
            queue.complete(job)
    assert shares == [0.25, 1] and run.status == "failed" and queue.finished


def test_the_probe_launches_a_kernel_and_counts_free_memory(monkeypatch):
    def no_kernel(*arguments, **keywords):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nHints")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (3 * GIB, 16 * GIB))
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert machine.probe_gpu() == 3 * GIB and not machine.has_lost_context(CUDA)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert machine.probe_gpu().endswith("no kernel image is available for execution on the device)")
    assert machine.has_lost_context(CUDA) and not machine.has_lost_context(torch.device("cpu"))


def test_a_gpu_adds_in_a_fixed_order_and_the_callers_flags_come_back():
    def flags():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.allow_tf32

    with machine.repeatable(CUDA):
        assert flags() == (True, False) and torch.is_deterministic_algorithms_warn_only_enabled()
    assert flags() == (False, True)


def test_a_long_wait_for_a_gpu_is_explained(shared_ray, monkeypatch, capsys):
    def wait_once(asked, timeout):
        monkeypatch.setattr(ray, "wait", lambda asked, timeout: (asked, []))
        monkeypatch.setattr(ray, "get", lambda asked: ray.cancel(asked) or GIB)
        return [], asked

    monkeypatch.setattr(ray, "wait", wait_once)
    assert clusters.find_placement(Options(device="cuda"), LARGE).device_type == "cuda"
    assert "quota of spot GPUs" in capsys.readouterr().err


def declaring(**resources):
    return {"RAY_OVERRIDE_RESOURCES": json.dumps(resources)}


@pytest.mark.endurance
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_beside_a_gpu_that_torch_cannot_use_every_core_trains(make_sweep):
    sweep = make_sweep(*grid(eta="0.1,0.2,0.3,0.4"))
    sweep.hold_at(-1)
    sweep.start(**declaring(CPU=2, GPU=1)).driver.until(lambda: len(sweep.workers()) == 2)
    sweep.hold_at(math.inf)
    sweep.finish()
    assert "warning: the GPU is left unused" in sweep.errors()
    assert {run.provenance["gpu_share"] for run in Results(sweep.out).runs} == {"0"}


@pytest.mark.endurance
def test_bomes_mnist_grid_keeps_four_gpus_busy(make_sweep, needs_data):
    needs_data(TASKS["cleaning-mnist"]())
    sweep = make_sweep("traced-mnist", "--methods", "bome", "--steps", 1, "--seeds", 0)
    sweep.hold_at(-1)
    sweep.start(PRETEND_GPUS="1", **declaring(CPU=16, GPU=4))
    sweep.driver.until(lambda: len(list(filter(None, sweep.workers()))) >= 4)
    assert sorted(sweep.workers()) == ["0", "1", "2", "3"]
    sweep.driver.destroy()
