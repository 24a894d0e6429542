"""The time and memory of `replay`, against the training run that it differentiates.

    python benchmarks/replay.py [--optimizer sgd|adam] [--steps 1000] [--rounds 3]

The problem is a weight for each training row of a 256-256-10 network, on random data. The two sides are timed
in turn. Memory is the peak that one outer step adds to a fresh process.
"""

import argparse
import multiprocessing
import os
import resource
import time
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from bisweep.methods import METHODS
from bisweep.tasks import Baseline, Learner, ModuleTask, Pack

ROWS, WIDTH = 2000, 256


@dataclass(frozen=True)
class RowWeights(ModuleTask):
    def modules(self) -> tuple[nn.Module, nn.Module]:
        network = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 10))
        return nn.ParameterDict({"weights": torch.ones(ROWS)}), network

    def dataset(self, split: str, seed: int) -> TensorDataset:
        inputs = torch.randn(ROWS if split == "train" else 200, WIDTH)
        return TensorDataset(inputs, inputs[:, :10].argmax(dim=1), torch.arange(len(inputs)))

    def inner(self, v: nn.ParameterDict, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        return (v["weights"][batch[2]] * cross_entropy(theta(batch[0]), batch[1], reduction="none")).mean()

    def outer(self, v: nn.ParameterDict, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        return cross_entropy(theta(batch[0]), batch[1])


def learner(kind: type, steps: int, optimizer: str) -> Learner:
    torch.set_num_threads(1)
    return RowWeights().learner(Pack([kind(inner_lr=0.001, inner_steps=steps, inner_optimizer=optimizer)]))


def seconds(kind: type, steps: int, optimizer: str) -> float:
    run, began = learner(kind, steps, optimizer), time.process_time()
    run.advance()
    return time.process_time() - began


def added_mebibytes(steps: int, optimizer: str) -> float:
    learner(METHODS["replay"], 1, optimizer).advance()  # loads what any first step does
    run, before = learner(METHODS["replay"], steps, optimizer), psutil.Process().memory_info().rss
    run.advance()
    return (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=("sgd", "adam"), default="sgd")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    steps, optimizer = options.steps, options.optimizer

    # First, since a child's peak starts from its parent's. glibc must give freed tensors back to be measured.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        short, long = (pool.apply(added_mebibytes, (length, optimizer)) for length in (steps // 10, steps))
    print(
        f"memory: {short:.0f} MiB at {steps // 10} steps, {long:.0f} MiB at {steps}: {long / short:.1f} times"
    )

    kinds = Baseline, METHODS["replay"]
    rounds = [[seconds(kind, steps, optimizer) for kind in kinds] for _ in range(options.rounds)]
    alone, replay = map(min, zip(*rounds, strict=True))
    print(f"time: {alone:.2f} s to train, {replay:.2f} s to replay: {replay / alone:.1f} times")


if __name__ == "__main__":
    main()
