"""Minibatch steps on MNIST hyper-cleaning, against benchopt's JAX solvers: CPU ms for each configuration.

    python -m venv ../jax && ../jax/bin/pip install benchopt jax scikit-learn
    git clone https://github.com/benchopt/benchmark_bilevel ../benchmark_bilevel
    taskset -c 0 python benchmarks/minibatches.py ../jax/bin/python ../benchmark_bilevel

Both sides have the same rows, ten inner steps, ten Hessian products and no momentum. They are timed in turn,
several times over, so that both meet the same machine. `taskset` holds JAX to one thread.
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

import lean_cleaning
import numpy as np
import torch

from bisweep.allocator import keep_freed_memory
from bisweep.tasks import TASKS, Pack

TASK = TASKS["cleaning-mnist"]()
PACK = 15
LOOPS = {"inner_steps": 10, "solver_steps": 10, "neumann_lr": 0.001}
#: Each method's settings, and the steps that are timed at a batch of 64. benchopt's defaults are the same.
METHODS = {"soba": ({}, 256), "stocbio": (LOOPS, 32), "vrbo": (LOOPS | {"period": 10**9}, 8)}


def ours(method: str, batch: int, size: int, steps: int) -> Callable[[], float]:
    settings = METHODS[method][0] | {"batch_size": batch, "momentum": 0.0, "inner_lr": 0.001}
    learner = TASK.learner(
        Pack([TASK.configure(method, settings | {"outer_lr": 1.0 + n}) for n in range(size)])
    )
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


def write_rows(path: Path) -> None:
    data = lean_cleaning.load(TASK)
    train, val1 = data.train, data.validation1
    np.savez(
        path, train_x=train.x.T.contiguous(), train_y=train.y, val1_x=val1.x.T.contiguous(), val1_y=val1.y
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="of an environment with JAX and benchopt")
    parser.add_argument("checkout", help="of benchopt/benchmark_bilevel")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()

    print(f"| Method | Batch | benchopt | Alone | Pack of {PACK} | Speed alone | Speed in a pack |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_rows(rows := Path(folder) / "rows.npz")
        command = [options.python, Path(__file__).with_name("benchopt_steps.py"), options.checkout, rows]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as benchopt:
            for method, batch in itertools.product(options.methods, (64, 500)):
                steps = METHODS[method][1] * 64 // batch
                sides = [
                    partial(theirs, benchopt, method, batch, 2 * steps),
                    ours(method, batch, 1, steps),
                    ours(method, batch, PACK, max(1, steps // 4)),
                ]
                rounds = [[1000 * side() for side in sides] for _ in range(options.rounds)]
                jax, alone, packed = map(statistics.median, zip(*rounds, strict=True))
                times = " | ".join(f"{each:.3g}" for each in (jax, alone, packed))
                print(
                    f"| `{method}` | {batch} | {times} | {jax / alone:.2f} | {jax / packed:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
