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

CHECKOUT, DATA = map(Path, sys.argv[1:3])
TASK = sys.argv[3]
RIDGE = 0.001


def cleaning(split: str) -> tuple[Callable, int]:
    """Hyper-cleaning's loss on a split, from benchopt's own code, and its number of rows."""
    weighted = split == "train"
    theirs = runpy.run_path(str(CHECKOUT / "datasets" / "mnist.py"))["weighted_loss" if weighted else "loss"]
    with np.load(DATA) as data:
        x, y = jnp.array(data[f"{split}_x"]), jax.nn.one_hot(data[f"{split}_y"], 10)

    @partial(jax.jit, static_argnames="batch_size")
    def value(theta: Any, v: Any, start: int = 0, batch_size: int = 1) -> Any:
        cut = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=batch_size)
        if weighted:
            return theirs(theta, cut(v), cut(x), cut(y)) + RIDGE * (theta**2).sum()
        return theirs(theta, v, cut(x), cut(y))

    return value, len(x)


def regularization(split: str) -> tuple[Callable, int]:
    """The same for 20 Newsgroups, which benchopt lacks. Its batches are fixed, so each is cut beforehand."""
    with np.load(DATA) as data:
        offsets, columns, entries, y = (data[f"{split}_{name}"] for name in ("offsets", "columns", "x", "y"))
    row_of_entry = np.arange(len(y)).repeat(np.diff(offsets))

    def batches(size: int) -> list[Any]:
        """Rows, columns and entries, padded with zeros to the length of the longest batch; and labels."""
        parts = [np.split(array, offsets[size:-1:size]) for array in (row_of_entry % size, columns, entries)]
        parts.append(np.split(y, range(size, len(y), size)))
        longest = [max(map(len, part)) for part in parts]
        return [
            jnp.array(np.stack([np.pad(batch, (0, length - len(batch))) for batch in part]))
            for part, length in zip(parts, longest, strict=True)
        ]

    @partial(jax.jit, static_argnames="batch_size")
    def value(theta: Any, v: Any, start: int = 0, batch_size: int = 1) -> Any:
        rows, words, counts, labels = (part[start // batch_size] for part in batches(batch_size))
        theta = theta.reshape(len(v), -1)
        logits = jax.ops.segment_sum(counts[:, None] * theta[words], rows, batch_size)
        loss = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()
        return loss + (jnp.exp(v)[:, None] * theta**2).mean() / 2 if split == "train" else loss

    return value, len(y)


@cache
def problem() -> tuple[Any, ...]:
    """The objectives, their rows and the starts, as `set_objective` takes them."""
    objective = cleaning if TASK == "cleaning-mnist" else regularization
    (inner, inner_rows), (outer, outer_rows) = map(objective, ("train", "val1"))
    with np.load(DATA) as data:
        return inner, outer, inner_rows, outer_rows, *map(jnp.zeros, data["sizes"])


@cache
def compiled(request: str) -> Callable[[], float]:
    name, steps, parameters = json.loads(request)
    solver = runpy.run_path(str(CHECKOUT / "solvers" / f"{name}.py"))["Solver"].get_instance(**parameters)
    solver.run_once = lambda stop: None  # its warm-up needs the whole of benchopt's runner
    solver.set_objective(*problem())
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
