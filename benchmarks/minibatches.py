"""Minibatch steps against benchopt's JAX solvers: CPU ms for each configuration.

    python -m venv ../jax && ../jax/bin/pip install benchopt jax scikit-learn
    git clone https://github.com/benchopt/benchmark_bilevel ../benchmark_bilevel
    taskset -c 0 python benchmarks/minibatches.py ../jax/bin/python ../benchmark_bilevel

Both sides have the same rows, ten inner steps, ten Hessian products and no momentum. They are timed in turn,
several times over, so that both meet the same machine. `taskset` holds JAX to one thread. On 20 Newsgroups
both hold identical features once, and bisweep has no packs.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lean_cleaning
import numpy as np
import torch

from bisweep.allocator import keep_freed_memory
from bisweep.tasks import TASKS, Pack, Task
from bisweep.tasks.base import Replaying

#: Each task, and how many times longer its steps are.
LENGTHS = {"cleaning-mnist": 1, "regularization-20news": 8}
PACK = 15
LOOPS = {"inner_steps": 10, "solver_steps": 10, "neumann_lr": 0.001}
#: Each method's settings, and the steps that are timed at a batch of 64. benchopt's defaults are the same.
METHODS = {"soba": ({}, 256), "stocbio": (LOOPS, 32), "vrbo": (LOOPS | {"period": 10**9}, 8)}


def ours(
    task: Task, method: str, batch: int, size: int, steps: int, how: Replaying | None
) -> Callable[[], float]:
    settings = METHODS[method][0] | {"batch_size": batch, "momentum": 0.0, "inner_lr": 0.001}
    rows = [task.configure(method, settings | {"outer_lr": 1.0 + n}) for n in range(size)]
    learner = task.learner(Pack(rows, replaying=how))
    for _ in range(steps if how else 1):  # past a replay's early checks
        learner.advance()

    def seconds() -> float:
        began = time.process_time()
        for _ in range(steps):
            learner.advance()
        return (time.process_time() - began) / (steps * size)

    return seconds


def theirs(benchopt: subprocess.Popen, method: str, batch: int, steps: int) -> float:
    assert benchopt.stdin and benchopt.stdout
    request = [method, steps, {"batch_size": batch, "step_size": 0.001}]
    print(json.dumps(request), file=benchopt.stdin, flush=True)
    return float(benchopt.stdout.readline())


def write_rows(task: Any, path: Path) -> None:
    if task.family == "cleaning":
        data = lean_cleaning.load(task)
        splits = [{"x": split.x.T.contiguous(), "y": split.y} for split in (data.train, data.validation1)]
        sizes = data.theta0.numel(), len(data.train.y)
    else:
        data = task.prepared(0)
        splits = [
            {"offsets": split.x.offsets, "columns": split.x.columns, "x": split.x.entries, "y": split.labels}
            for split in (data.train, data.validation1)
        ]
        sizes = data.theta0.numel(), data.train.x.width
    named = zip(("train", "val1"), splits, strict=True)
    np.savez(path, sizes=sizes, **{f"{split}_{key}": part[key] for split, part in named for key in part})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="of an environment with JAX and benchopt")
    parser.add_argument("checkout", help="of benchopt/benchmark_bilevel")
    parser.add_argument("--task", choices=LENGTHS, default="cleaning-mnist")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", nargs="+", type=int, default=[64, 500])
    parser.add_argument("--compile", action="store_true", help="time `--compile always` too")
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()

    task = TASKS[options.task]()
    sizes = [1, PACK] if task.family == "cleaning" else [1]
    ways = [None, Replaying(compiled=True, selective=False)] if options.compile else [None]
    cases = list(itertools.product(ways, sizes))
    titles = [f"{'Compiled' if how else 'Speed'}, in a pack of {size}" for how, size in cases]
    print("| Method | Batch | benchopt, ms |", " | ".join(titles), "|")
    with tempfile.TemporaryDirectory() as folder:
        write_rows(task, rows := Path(folder) / "rows.npz")
        script = Path(__file__).with_name("benchopt_steps.py")
        command = [options.python, script, options.checkout, rows, options.task]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as benchopt:
            for method, batch in itertools.product(options.methods, options.batches):
                steps = max(1, METHODS[method][1] * 64 // batch // LENGTHS[options.task])
                sides = [partial(theirs, benchopt, method, batch, 2 * steps)]
                sides += [
                    ours(task, method, batch, size, max(1, steps // min(size, 4)), how) for how, size in cases
                ]
                rounds = [[1000 * side() for side in sides] for _ in range(options.rounds)]
                jax, *found = map(statistics.median, zip(*rounds, strict=True))
                speeds = " | ".join(f"{jax / own:.2f}" for own in found)
                print(f"| `{method}` | {batch} | {jax:.3g} | {speeds} |", flush=True)


if __name__ == "__main__":
    main()
