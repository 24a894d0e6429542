"""benchopt's side of `minibatches.py`. It runs in an environment that has JAX and benchopt, not bisweep.

Each line of standard input names a solver and its parameters. The answer is the CPU seconds of one step.
"""

import json
import runpy
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

CHECKOUT, DATA = map(Path, sys.argv[1:])
RIDGE = 0.001


def objective(split: str, theirs: Callable, weighted: bool) -> tuple[Callable, int]:
    with np.load(DATA) as data:
        x, y = jnp.array(data[f"{split}_x"]), jax.nn.one_hot(data[f"{split}_y"], 10)

    @partial(jax.jit, static_argnames="batch_size")
    def value(theta: Any, v: Any, start: int = 0, batch_size: int = 1) -> Any:
        cut = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=batch_size)
        if weighted:
            return theirs(theta, cut(v), cut(x), cut(y)) + RIDGE * (theta**2).sum()
        return theirs(theta, v, cut(x), cut(y))

    return value, len(x)


@cache
def objectives() -> tuple[Callable, int, Callable, int]:
    losses = runpy.run_path(str(CHECKOUT / "datasets" / "mnist.py"))
    return *objective("train", losses["weighted_loss"], True), *objective("val1", losses["loss"], False)


@cache
def compiled(request: str) -> Callable[[], float]:
    name, steps, parameters = json.loads(request)
    solver = runpy.run_path(str(CHECKOUT / "solvers" / f"{name}.py"))["Solver"].get_instance(**parameters)
    inner, inner_rows, outer, outer_rows = objectives()
    solver.run_once = lambda stop: None  # its warm-up needs the whole of benchopt's runner
    solver.set_objective(inner, outer, inner_rows, outer_rows, jnp.zeros(7850), jnp.zeros(inner_rows))
    # VRBO starts after its first step, so that no full-batch estimate is timed.
    run = partial(solver.one_epoch, solver.init(), steps, *([1] if name == "vrbo" else []))
    jax.block_until_ready(run())

    def seconds() -> float:
        began = time.process_time()
        jax.block_until_ready(run())
        return (time.process_time() - began) / steps

    return seconds


if __name__ == "__main__":
    sys.path.insert(0, str(CHECKOUT))
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            seconds = compiled(line)()
        print(seconds, flush=True)
