"""Plain steps against replayed ones, on a 64-32-10 network with a weight for each of its 1000 rows.

steps   one step, alone and in a pack, with the sides timed in turn
sweep   a sweep of a user's minibatch method: the seconds of its runs, its wall time and its peak memory

On a GPU, `steps --device cuda` also times MNIST's closed forms, and both replayed sides are CUDA graphs.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from bisweep.allocator import keep_freed_memory
from bisweep.methods import METHODS, Problem, State, StochasticMethod
from bisweep.tasks import TASKS, Learner, ModuleTask, Pack, Task
from bisweep.tasks.base import Replaying

ROWS, BATCH, SECONDS = 1000, 32, 0.2
SIDES = {"never": None, "traced": Replaying(selective=False), "compiled": Replaying(True, selective=False)}


@TASKS.register("mlp")
@dataclass(frozen=True)
class Mlp(ModuleTask):
    def modules(self) -> tuple[nn.Module, nn.Module]:
        network = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
        return nn.ParameterDict({"w": torch.zeros(ROWS)}), network

    def dataset(self, split: str, seed: int) -> TensorDataset:
        x = torch.randn(ROWS, 64, generator=torch.Generator().manual_seed(sum(split.encode())))
        return TensorDataset(x, x[:, :10].argmax(dim=1), torch.arange(ROWS))

    def inner(self, v: Any, theta: Any, batch: Any) -> torch.Tensor:
        x, y, rows = batch
        return (v["w"][rows].sigmoid() * cross_entropy(theta(x), y, reduction="none")).mean()

    def outer(self, v: Any, theta: Any, batch: Any) -> torch.Tensor:
        return cross_entropy(theta(batch[0]), batch[1])


@METHODS.register("identity")
@dataclass(frozen=True)
class Identity(StochasticMethod):
    """The hypergradient with the Hessian taken to be the identity, and a decaying step."""

    def step(self, problem: Problem, state: State) -> State:
        generator = state.generator()
        f = problem.outer.sample(self.batch_size, generator).at(state.v, state.theta)
        g = problem.inner.sample(self.batch_size, generator).at(state.v, state.theta)
        theta = self.move_theta(state.theta, g.grad_theta, self.inner_lr * self.decay(state, 0.1))
        return self.move_v(problem, state.update(theta=theta), f.grad_v - g.mixed(f.grad_theta))


def milliseconds(learner: Learner) -> float:
    """Of one step. A CPU's own time leaves out waiting for a core."""
    clock = time.process_time if learner.pack.device.type == "cpu" else time.perf_counter
    steps, began = 0, clock()
    while clock() - began < SECONDS:
        learner.advance()
        steps += 1
    learner.diverged().any().item()  # waits for a GPU
    return 1000 * (clock() - began) / steps


def time_steps(task: Task, name: str, size: int, batch: int, options: argparse.Namespace) -> None:
    settings = {"batch_size": batch} if "batch_size" in METHODS[name].specs() else {}
    rows = [task.configure(name, settings | {"inner_lr": 0.01 + 1e-4 * row}) for row in range(size)]
    device = torch.device(options.device)
    learners = [task.learner(Pack(rows, device=device, replaying=how)) for how in SIDES.values()]
    for learner in learners:
        # Past the last early check of a replay, which a run's own clock leaves out too.
        for _ in range(101 if learner.pack.replaying else 2):
            learner.advance()
        if reasons := learner.why_not_replayed():
            sys.exit("\n".join(reasons))
    rounds = [[milliseconds(learner) for learner in learners] for _ in range(options.rounds)]
    ratios = (statistics.median(times[0] / times[side] for times in rounds) for side in (1, 2))
    plain = statistics.median(times[0] for times in rounds)
    print(f"| {task.name} | `{name}` | {size} | {plain:.3g} |", *(f"{x:.1f} |" for x in ratios), flush=True)


def time_sweep(mode: str, steps: int) -> tuple[float, float, int]:
    """The seconds of all runs, the command's, and the most bytes that its processes held together."""
    flags = f"--methods identity --space auto --trials 16 --steps {steps} --set batch_size={BATCH} --seeds 2"
    flags += f" --no-controls --executor local --workers 1 --compile {mode}"
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "bisweep", "sweep", "mlp", "--plugin", __file__, "--out", out]
        began, peak = time.perf_counter(), 0
        process = psutil.Popen([*command, *flags.split()], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(x.memory_info().rss for x in (process, *process.children(True))))
            time.sleep(0.1)
        wall = time.perf_counter() - began
        from bisweep.orchestrator import Results

        return sum(run.seconds for run in Results(out).runs), wall, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("steps", "sweep"))
    parser.add_argument("--methods", nargs="+", default=["soba", "bome", "itd"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=1000, help="of each run of the sweep")
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()

    if options.part == "sweep":
        print("| `--compile` | Seconds of training | Times quicker | Wall seconds | Peak MiB |")
        found = {mode: time_sweep(mode, options.steps) for mode in ("never", "auto", "always")}
        for mode, (seconds, wall, peak) in found.items():
            print(
                f"| {mode} | {seconds:.3g} | {found['never'][0] / seconds:.1f} | {wall:.0f} | {peak >> 20} |"
            )
        return
    print("| Task | Method | Pack | Plain step, ms | Times quicker, traced | Compiled |")
    for name in options.methods:
        for size in (1, 16):
            time_steps(Mlp(step_rows=BATCH), name, size, BATCH, options)
    if options.device == "cuda":
        time_steps(TASKS["cleaning-mnist"](), "soba", 15, 64, options)


if __name__ == "__main__":
    main()
