"""What packing saves on hyper-cleaning: milliseconds per step and configuration.

    python benchmarks/packs.py [--task cleaning-mnist] [--method bome|aid_cg|soba|stocbio] [--device cuda]

Every way of stepping is timed in turn, several times over, so that all of them meet the same machine.
With `--random-data` it needs torch alone: rows of MNIST's size stand in for the task's.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import lean_cleaning
import torch
from torch import Tensor

from bisweep.methods import Problem, Settings
from bisweep.orchestrator.training.devices import repeatable
from bisweep.tasks import TASKS, BilevelLearner, Pack
from bisweep.tasks.cleaning.data import Split, Splits
from bisweep.tasks.cleaning.task import CPU, CleaningTask
from bisweep.tasks.onednn import times_transposed

Step = Callable[[], object]
PACK_SIZES = (1, 2, 3, 5, 10, 15, 30)


@dataclass(frozen=True)
class RandomRows(CleaningTask):
    """Dense random pixels, labelled by a random linear model; half of the training labels are redrawn."""

    def splits(self, seed: int) -> Splits:
        generator = torch.Generator().manual_seed(seed)
        pixels = torch.randint(256, (60000, 784), generator=generator, dtype=torch.uint8)
        labels = ((pixels - 127.5) @ torch.randn(784, 10, generator=generator)).argmax(dim=1)
        labels[:25000] = torch.randint(10, (25000,), generator=generator)
        train, first, second = map(
            Split, pixels.split([50000, 5000, 5000]), labels.split([50000, 5000, 5000])
        )
        return Splits(train, first, second, classes=10)


def grid(task: CleaningTask, method: str) -> list[Settings]:
    """BOME's 30 configurations at T = 1; for another method, 10 of them three times over."""
    points = itertools.product((0.1, 0.5, 0.9), (1000, 500, 100, 50, 10), (0.9, 0.0))
    return [
        task.configure(
            method, {"outer_lr": rate, "momentum": momentum, **({"eta": eta} if method == "bome" else {})}
        )
        for eta, rate, momentum in points
    ]


def through_functions(data: lean_cleaning.Data, row: Settings, device: torch.device) -> Step:
    problem = Problem.from_functions(
        outer=lambda v, theta: data.validation1.losses(theta).mean(),
        inner=lambda v, theta: lean_cleaning.inner_value(v, theta, data.train.losses(theta)),
        project=lambda v: v.clamp(0, 1),
    )
    v0 = data.theta0.new_full(data.train.y.shape, 0.5)
    return BilevelLearner(Pack([row], device=device), problem, v0, data.theta0).advance


def lean(data: lean_cleaning.Data, row: Settings) -> Step:
    kind = lean_cleaning.LeanBome if row.name == "bome" else lean_cleaning.LeanAidCg
    names = ("outer_lr", "momentum", "inner_steps", "eta")
    return kind(data, **{name: value for name, value in row.values().items() if name in names}).step


def median_seconds(steps: dict[str, Step], device: torch.device, rounds: int) -> dict[str, float]:
    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
            return time.perf_counter()
        return time.process_time()

    repeats = 20 if device.type == "cuda" else 2
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(rounds), steps.items()):
        step()  # brings its data back into the cache, as in a real run
        began = clock()
        for _ in range(repeats):
            step()
        times[name].append((clock() - began) / repeats)
    return {name: statistics.median(taken) for name, taken in times.items()}


def dense_operations(data: lean_cleaning.Data, row: Settings) -> float:
    """The floating-point operations of one configuration's step, were every product dense."""
    steps = int(row.values()["inner_steps"])
    train_products = 2 * steps + 1 if row.name == "bome" else 4 * steps + 1
    return 2 * data.theta0.numel() * (train_products * len(data.train.y) + 2 * len(data.validation1.y))


def compare_with_cpu(task: CleaningTask, rows: Sequence[Settings], device: torch.device) -> None:
    def losses(where: torch.device) -> Tensor:
        learner = task.learner(Pack(rows, device=where))
        for _ in range(20):
            learner.advance()
        return task.validate(learner)["val2_loss"].cpu()

    difference = (losses(device) / losses(CPU) - 1).abs().max()
    print(
        f"After 20 steps, validation 2 losses differ from the CPU's by at most {difference:.1e} (relative)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--task", default="cleaning-mnist", choices=[n for n in TASKS if n.startswith("cleaning-")]
    )
    parser.add_argument("--method", default="bome", choices=("bome", "aid_cg", "soba", "stocbio"))
    parser.add_argument("--device", default=CPU, type=torch.device)
    parser.add_argument("--rounds", default=5, type=int)
    parser.add_argument("--random-data", action="store_true", help="always so on CUDA")
    options = parser.parse_args()

    device, on_cuda = options.device, options.device.type == "cuda"
    torch.set_num_threads(1)
    task = RandomRows() if options.random_data or on_cuda else TASKS[options.task]()
    rows, data = grid(task, options.method), lean_cleaning.load(task, device=device)
    square = torch.randn((8192, 8192) if on_cuda else (1536, 1536), device=device)

    packs = {f"pack of {size}": size for size in PACK_SIZES}
    steps: dict[str, Step] = {}
    if full_batch := options.method in ("bome", "aid_cg"):
        steps = {
            "from_functions": through_functions(data, rows[0], device),
            "lean autograd": lean(data, rows[0]),
        }
    steps |= {name: task.learner(Pack(rows[:size], device=device)).advance for name, size in packs.items()}
    peaks = {"matmul": lambda: square @ square.T}
    if not on_cuda:
        peaks["oneDNN"] = lambda: times_transposed(square, square)
    with repeatable(device):  # as in a sweep
        seconds = median_seconds(steps | peaks, device, options.rounds)
    cost = {name: seconds[name] / packs.get(name, 1) for name in steps}

    hardware = torch.cuda.get_device_name(device) if on_cuda else "one CPU thread"
    print(f"{options.method} on {task.name or 'random rows'}, {hardware}, torch {torch.__version__}")
    yardsticks = list(cost)[: 3 if full_batch else 1]
    print(f"{'':16}{'ms':>10}" + "".join(f"{f'vs {name}':>20}" for name in yardsticks))
    for name, own in cost.items():
        ratios = "".join(f"{cost[other] / own:>19.1f}x" for other in yardsticks)
        print(f"{name:16}{1000 * own:>10.3f}{ratios}")

    if full_batch:
        rate = dense_operations(data, rows[0]) / cost["pack of 30"]
        print(f"The pack of 30 does the work of {rate / 1e9:.0f} dense GFLOP/s, skipped zeros included:")
        for name in peaks:
            peak = 2 * len(square) ** 3 / seconds[name]
            print(f"  {rate / peak:.0%} of the sgemm peak through {name}, {peak / 1e9:.0f} GFLOP/s")
    if on_cuda:
        compare_with_cpu(task, rows[:10], device)


if __name__ == "__main__":
    main()
