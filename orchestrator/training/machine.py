"""What this process may use of the machine that it runs on."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import joblib
import psutil
import torch

from bisweep.errors import UsageError
from bisweep.tasks import Task


def usable_cores() -> int:
    """joblib heeds `taskset`, cpusets and quotas. Slurm does not always enforce what it allots."""
    cores = joblib.cpu_count()
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE") or cores))


def usable_memory() -> int:
    """In bytes. Slurm counts in MiB, and 0 means the whole node's."""
    per_node, per_core = (int(os.environ.get(f"SLURM_MEM_PER_{each}") or 0) for each in ("NODE", "CPU"))
    available = int(psutil.virtual_memory().available)
    return min(available, (per_node or per_core * usable_cores()) * 2**20 or available)


def probe_gpu() -> int | str:
    """The GPU's free bytes, or why torch cannot compute on it."""
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    # A torch with no kernels for this GPU still reads its properties.
    return _launch_fault() or torch.cuda.mem_get_info()[0]


def is_spoiled(device: torch.device) -> bool:
    """After some errors, such as a label out of range, no kernel runs on the GPU until the process ends."""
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
    print(f"warning: the GPU is left unused, since {fault}. Training on cores instead.", file=sys.stderr)


def local_device(asked: str, task: Task) -> torch.device:
    """For work in this very process."""
    if asked == "cuda" or (asked == "auto" and torch.cuda.is_available() and task.gains_from_gpu()):
        if not isinstance(found := probe_gpu(), str):
            return torch.device("cuda")
        fall_back_to_cores(asked, found)
    return torch.device("cpu")


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """On a GPU: kernels that add in a fixed order, where torch has them, and convolutions in true float32."""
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
