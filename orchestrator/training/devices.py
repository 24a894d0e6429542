"""What this process may use of the machine that it runs on."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import joblib
import psutil
import torch

from bisweep.environment import environment
from bisweep.errors import UsageError
from bisweep.log import logger
from bisweep.tasks import Task

Item = TypeVar("Item")


def usable_cores() -> int:
    """The cores that `taskset`, cpusets, quotas and Slurm allow. Slurm does not always enforce its share."""
    cores = joblib.cpu_count()
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE") or cores))


def usable_memory() -> int:
    """The free bytes, within a Slurm job's share. Slurm counts in MiB, and 0 means the whole node's."""
    units = {"NODE": 1, "CPU": usable_cores(), "GPU": int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)}
    shares = (int(os.environ.get(f"SLURM_MEM_PER_{unit}") or 0) * count for unit, count in units.items())
    available = int(psutil.virtual_memory().available)
    return min(available, next(filter(None, shares), 0) * 2**20 or available)


def probe_gpu() -> int | str:
    """The GPU's free bytes, or why torch cannot compute on it."""
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    # A torch with no kernels for this GPU still reads its properties.
    return _launch_fault() or torch.cuda.mem_get_info()[0]


def has_lost_context(device: torch.device) -> bool:
    """Whether no kernel will run on the GPU until the process ends, as after a label out of range."""
    return device.type == "cuda" and bool(_launch_fault())


def _launch_fault() -> str | None:
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot run a kernel on the GPU ({str(error).splitlines()[0]})"
    return None


def fall_back_to_cores(asked: str, fault: str) -> None:
    if asked == "cuda":
        raise UsageError(f"--device cuda: {fault}")
    logger.warning("the GPU is left unused, since %s. Training on cores instead.", fault)


def local_device(asked: str, task: Task) -> torch.device:
    """The device for work in this very process."""
    if asked == "cuda" or (asked == "auto" and torch.cuda.is_available() and task.gains_from_gpu()):
        if not isinstance(found := probe_gpu(), str):
            return torch.device("cuda")
        fall_back_to_cores(asked, found)
    return torch.device("cpu")


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def repeatably(device: torch.device, train: Callable[[], Iterator[Item]]) -> Iterator[Item]:
    """The items of `train`, made with deterministic kernels. It starts again if an operation has none.

    Only the strict mode makes attention deterministic, and there such an operation raises an error.
    """
    try:
        with repeatable(device, strict=True):
            yield from train()
        return
    except Exception as error:
        if device.type != "cuda" or "use_deterministic_algorithms(True)" not in str(error):
            raise
    with repeatable(device):
        yield from train()


@contextmanager
def repeatable(device: torch.device, strict: bool = False) -> Iterator[None]:
    """Have a GPU add in a fixed order, where torch has such kernels, and convolve in true float32."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    deterministic: Any = torch.utils.deterministic
    benchmark, precisions = cudnn.benchmark, (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    ordered = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = deterministic.fill_uninitialized_memory
    cudnn.benchmark = False
    _set_cudnn_precision("ieee", "ieee")
    deterministic.fill_uninitialized_memory = False  # a launch for each new tensor, which small steps feel
    torch.use_deterministic_algorithms(True, warn_only=not strict and (only_warned or not ordered))
    try:
        with environment({}, defaults={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}):  # torch 2.9 asks for it
            yield
    finally:
        cudnn.benchmark, deterministic.fill_uninitialized_memory = benchmark, filled
        _set_cudnn_precision(*precisions)
        torch.use_deterministic_algorithms(ordered, warn_only=only_warned)


def _set_cudnn_precision(conv: str, rnn: str) -> None:
    cudnn: Any = torch.backends.cudnn
    cudnn.allow_tf32 = conv == "tf32"  # `cudnn.flags` raises an error if this older flag disagrees
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv, rnn
