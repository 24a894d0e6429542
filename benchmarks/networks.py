"""What a `ModuleTask` costs, on one CPU thread.

    python benchmarks/networks.py time      one step on a small ResNet, against the same step by hand
    python benchmarks/networks.py memory    the peak memory of those steps
    python benchmarks/networks.py pack      16 small MLPs in a pack, against 16 single runs
    python benchmarks/networks.py rows      a minibatch run's memory, with ten times the rows

ITD's step is also taken with TorchOpt, if that is installed. Memory is read as Linux reports it.
"""

import argparse
import os
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing import get_context, set_start_method
from pathlib import Path
from typing import Any

import psutil
import torch
from lean_networks import ETA, INNER_STEPS, RATE, ByHand, WithTorchOpt
from packs import CPU, Step, median_seconds
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset
from torchvision.models.resnet import BasicBlock

from bisweep.tasks import ModuleTask, Pack

METHODS, BATCH, MIB = ("soba", "bome", "itd"), 32, 2**20
SETTINGS = {"inner_steps": INNER_STEPS, "eta": ETA, "batch_size": BATCH, "decay_scale": 0.0}


def resnet8() -> nn.Module:
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), BasicBlock(16, 16)]
    for width in (32, 64):
        shortcut = nn.Sequential(nn.Conv2d(width // 2, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        layers.append(BasicBlock(width // 2, width, 2, shortcut))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


@dataclass(frozen=True)
class Drawn(Dataset):
    """Images that exist only while they are read, as files on a disk do."""

    rows: int

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[Tensor, int, int]:
        return torch.randn(3072, generator=torch.Generator().manual_seed(row)), row % 10, row


@dataclass(frozen=True)
class RowWeights(ModuleTask):
    network: str = "resnet"
    rows: int = 512
    streams: bool = False

    def modules(self) -> tuple[nn.Module, nn.Module]:
        mlp = nn.Sequential(nn.Linear(3072 if self.streams else 64, 32), nn.ReLU(), nn.Linear(32, 10))
        v = nn.ParameterDict({"weights": torch.full((self.rows,), 0.5)})
        return v, resnet8() if self.network == "resnet" else mlp

    def dataset(self, split: str, seed: int) -> Dataset:
        if self.streams:
            return Drawn(self.rows if split == "train" else 512)
        torch.manual_seed(sum(split.encode()))
        inputs = torch.randn(self.rows, *((3, 32, 32) if self.network == "resnet" else (64,)))
        return TensorDataset(inputs, torch.randint(10, (self.rows,)), torch.arange(self.rows))

    def inner(self, v: Any, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        inputs, labels, rows = batch
        return (v["weights"][rows] * cross_entropy(theta(inputs), labels, reduction="none")).mean()

    def outer(self, v: Any, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        return cross_entropy(theta(batch[0]), batch[1])

    def project(self, v: Any) -> None:
        v["weights"].clamp_(0, 1)


def learner(task: RowWeights, method: str, size: int = 1) -> Any:
    settings = {name: value for name, value in SETTINGS.items() if name in task.method(method).specs()}
    rows = [task.configure(method, settings | {"inner_lr": RATE / (1 + row)}) for row in range(size)]
    return task.learner(Pack(rows))


def ways(method: str, rows: int = 512, network: str = "resnet") -> dict[str, Any]:
    """The ways of stepping, by name. Each starts from the same θ, and has the same data."""
    task, rivals = RowWeights(network, rows, step_rows=BATCH), {"by hand": ByHand}
    if method == "itd" and find_spec("torchopt"):
        rivals["TorchOpt"] = WithTorchOpt
    found = {"bisweep": (ours := learner(task, method))}
    for name, kind in rivals.items():
        theta, splits = task.modules()[1], [ours.cache.reader.dataset(x).tensors for x in ("train", "val1")]
        nn.utils.vector_to_parameters(ours.state.theta[0].clone(), theta.parameters())
        found[name] = kind(theta, *splits, BATCH)
    return found


def steps(method: str, found: dict[str, Any]) -> dict[str, Step]:
    return {name: getattr(way, "advance" if name == "bisweep" else method) for name, way in found.items()}


def check_agreement(method: str) -> None:
    """Check that every way reaches the same v. With one batch for data, all see the same rows."""
    found = ways(method, rows=BATCH)
    for step in 2 * list(steps(method, found).values()):
        step()
    ours = found.pop("bisweep").state.v[0] - 0.5
    for name, way in found.items():
        assert (way.v - 0.5 - ours).norm() < 0.05 * ours.norm(), f"{method} {name} takes another step"


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def step_memory(method: str, name: str) -> int:
    """How far two steps raise the process's memory, once the libraries' code is loaded."""
    steps(method, ways(method, rows=2))[name]()
    step = steps(method, ways(method))[name]
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_bytes()
    step(), step()
    return peak_bytes() - before


def run_memory(rows: int) -> tuple[int, int]:
    """The peak of a run with its checks, and the largest reader process at its end."""
    set_start_method("fork", force=True)  # so that the readers are this process's children
    task = RowWeights("mlp", rows, streams=True, loader_workers=2)
    task.prepare()
    run = learner(task, "soba")
    for _ in range(20):
        run.advance()
    task.validate(run)
    return peak_bytes(), max(reader.memory_info().rss for reader in psutil.Process().children())


def in_new_process(function: Any, *arguments: Any) -> Any:
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}  # freed tensors go back at once
    context = get_context("forkserver")
    context.set_forkserver_preload(["bisweep.tasks", "torchvision"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def show(method: str, figures: dict[str, float], unit: str) -> None:
    ours = figures.pop("bisweep")
    others = (f"{name} {figure:.0f} {unit}, ratio {ours / figure:.2f}" for name, figure in figures.items())
    print(f"{method}: bisweep {ours:.0f} {unit}; {'; '.join(others)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("time", "memory", "pack", "rows"))
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--rounds", default=5, type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)

    if options.part == "rows":
        for rows in (100_000, 1_000_000):
            run, reader = (size / MIB for size in in_new_process(run_memory, rows))
            data = rows * Drawn(1)[0][0].nbytes / MIB
            print(f"{rows} rows, {data:.0f} MiB of images: peak {run:.0f} MiB, a reader {reader:.0f} MiB")
        return
    for method in options.methods:
        if options.part == "time":
            check_agreement(method)
            seconds = median_seconds(steps(method, ways(method)), CPU, options.rounds)
            show(method, {name: 1000 * taken for name, taken in seconds.items()}, "ms")
        elif options.part == "memory":
            found = ways(method)
            show(method, {name: in_new_process(step_memory, method, name) / MIB for name in found}, "MiB")
            ours = found["bisweep"]
            print(f"  estimated before a sweep: {ours.task.memory(ours.pack.rows[0], 1) / MIB:.0f} MiB")
        else:
            found = ways(method, network="mlp")
            pack = {"pack": learner(found["bisweep"].task, method, 16).advance}
            seconds = median_seconds(steps(method, found) | pack, CPU, 10 * options.rounds)
            together = seconds.pop("pack")
            alone = (f"{16 * one / together:.1f} times quicker than {name}" for name, one in seconds.items())
            print(f"{method}: a pack of 16 takes {1000 * together:.1f} ms; {'; '.join(alone)}")


if __name__ == "__main__":
    main()
