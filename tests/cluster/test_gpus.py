"""Machines with GPUs, stood in for: Ray is told of them, and torch's answers are made up."""

import json
import math
import os
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import ray
import torch
from torch.nn.functional import scaled_dot_product_attention

from bisweep.errors import ObjectiveError, UsageError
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
    assert [machine.local_device("auto", sized).type for sized in (task, LARGE)] == ["cpu", "cuda"]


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


@pytest.fixture
def on_one_gpu(tmp_path):
    """A queue of two small packs, of two runs each."""
    task = TASKS["toy-minimax"]()
    methods = [task.configure("bome", {"inner_steps": n, "eta": eta}) for n in (1, 2) for eta in (0.1, 0.2)]
    with closing(Ledger(tmp_path)) as ledger:
        runs = ledger.add([Run("search", "bome", "bome", method.values(), 0) for method in methods])
        queue = JobQueue(iter([[iter([Job(runs)])]]), ledger, None, Criterion(task.criterion))
        queue.start(Packer(task, task.methods(), Budget(1), Placement("cuda", 1, GIB)))
        yield queue


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        ObjectiveError("`inner` raised RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
    ],
)
def test_a_run_that_lacks_memory_on_a_shared_gpu_gets_a_whole_one_before_it_fails(on_one_gpu, error):
    queue, shares, runs = on_one_gpu, [], []
    while job := queue.take():
        shares.append(queue.gpu_share(job))
        runs += job.runs
        queue.record(job, [Update(run.key, from_exception(error)) for run in job.runs])
        queue.complete(job)
    assert shares == [0.25] * 2 + [1] * 4 and {run.status for run in runs} == {"failed"} and queue.finished


@pytest.mark.parametrize(
    ("cause", "others_share"),
    [
        ("CUDA-capable device(s) is/are busy or unavailable", 1),
        ("out of memory", 1),
        ("device-side assert triggered", 0.25),
    ],
)
def test_a_gpu_that_a_second_process_cannot_open_is_shared_no_more(on_one_gpu, cause, others_share):
    queue, first = on_one_gpu, on_one_gpu.take()
    queue.isolate_failure(first, from_exception(torch.AcceleratorError(f"CUDA error: {cause}")))
    other, again = queue.take(), queue.take()
    assert again.runs == first.runs and {run.status for run in again.runs} == {"unfinished"}
    assert (queue.gpu_share(again), queue.gpu_share(other)) == (1, others_share)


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


@pytest.mark.parametrize(
    ("flags", "precision"),
    [(torch.backends, "tf32"), (torch.backends.cudnn.conv, "ieee")],
    ids=["all", "conv"],
)
def test_tf32_stays_off_in_cudnn_under_torchs_newer_flags(request, flags, precision):
    def precisions():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision

    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    request.addfinalizer(lambda: setattr(flags, "fp32_precision", "none"))
    flags.fp32_precision = precision
    before = precisions()
    with machine.repeatable(CUDA):
        assert precisions() == ("ieee", "ieee")
        flags.fp32_precision = precision  # as a task's `modules` may
        assert precisions() == ("ieee", "ieee")
        with torch.backends.cudnn.flags(enabled=False):  # it reads the older flag
            pass
    assert precisions() == before


@pytest.mark.parametrize(("has_kernel", "modes"), [(True, [False]), (False, [False, True])])
def test_torch_only_warns_once_an_operation_has_shown_to_have_no_deterministic_kernel(has_kernel, modes):
    def train():
        assert torch.are_deterministic_algorithms_enabled() and os.environ["CUBLAS_WORKSPACE_CONFIG"]
        yield torch.is_deterministic_algorithms_warn_only_enabled()
        if not has_kernel:  # on a CPU too
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    with nullcontext() if has_kernel else pytest.warns(UserWarning, match="deterministic"):
        assert list(machine.repeatably(CUDA, train)) == modes
    assert not torch.are_deterministic_algorithms_enabled()


def test_attention_over_a_long_context_repeats_on_a_gpu(cuda):
    def gradients():
        inputs = torch.randn(3, 1, 2, 4096, 64, generator=torch.Generator().manual_seed(0))
        inputs = inputs.to(cuda).requires_grad_()
        for _ in range(5):
            yield from torch.autograd.grad(scaled_dot_product_attention(*inputs).square().sum(), inputs)

    first, *others = machine.repeatably(cuda, gradients)
    assert all(map(first.equal, others))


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
