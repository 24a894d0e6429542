"""What this process may use of the machine that it runs on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import joblib
import psutil
import torch

from bisweep.errors import UsageError
from bisweep.log import logger
from bisweep.tasks import Task


def usable_cores() -> int:
    """The cores that `taskset`, cpusets, quotas and Slurm allow. Slurm does not always enforce its share."""
    cores = joblib.cpu_count()
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE") or cores))


def usable_memory() -> int:
    """The free bytes, within a Slurm job's share. Slurm counts in MiB, and 0 means the whole node's."""
    per_node, per_core = (int(os.environ.get(f"SLURM_MEM_PER_{unit}") or 0) for unit in ("NODE", "CPU"))
    available = int(psutil.virtual_memory().available)
    return min(available, (per_node or per_core * usable_cores()) * 2**20 or available)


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


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Have a GPU add in a fixed order, where torch has such kernels, and convolve in true float32."""
    if device.type != "cuda":
        yield
        return
    cudnn = torch.backends.cudnn
    deterministic: Any = torch.utils.deterministic
    benchmark, tf32 = cudnn.benchmark, cudnn.allow_tf32
    ordered = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = deterministic.fill_uninitialized_memory
    cudnn.benchmark = cudnn.allow_tf32 = False
    deterministic.fill_uninitialized_memory = False  # a launch for each new tensor, which small steps feel
    torch.use_deterministic_algorithms(True, warn_only=only_warned or not ordered)
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = benchmark, tf32
        deterministic.fill_uninitialized_memory = filled
        torch.use_deterministic_algorithms(ordered, warn_only=only_warned)
