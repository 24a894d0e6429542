"""One BOME step at T = 1 on 20 Newsgroups, four ways, on one thread; then the peak memory of whole trials.

python benchmarks/newsgroups.py
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from lean_newsgroups import LeanBome, sparse_tensor
from torch import Tensor
from torch.nn.functional import cross_entropy

from bisweep.methods import Problem
from bisweep.tasks import BilevelLearner, Pack
from bisweep.tasks.regularization.task import Newsgroups

ROUNDS, STEPS_A_ROUND = 7, 5
#: Method, settings and steps. SABA needs enough steps to fill its tables.
TRIALS = [
    ("bome", {}, 5),
    ("itd", {"inner_steps": 20}, 3),
    ("saba", {"batch_size": 500}, 80),
]


def through_autograd(pack: Pack) -> BilevelLearner:
    """The task as a user would hand it to bisweep: two functions on sparse tensors."""
    data = Newsgroups(merge_duplicates=False).prepared(pack.seed)
    x_train, x_validation = sparse_tensor(data.train.x), sparse_tensor(data.validation1.x)

    def f(v: Tensor, theta: Tensor) -> Tensor:
        return cross_entropy(x_validation @ theta, data.validation1.labels)

    def g(v: Tensor, theta: Tensor) -> Tensor:
        return cross_entropy(x_train @ theta, data.train.labels) + 0.5 * (theta**2 * v.exp()[:, None]).mean()

    return BilevelLearner(pack, Problem.from_functions(f, g), torch.zeros(len(data.theta0)), data.theta0)


def seconds_a_step(steps: dict[str, Callable[[], None]]) -> dict[str, float]:
    """Each contender's median. They take turns, so that the machine's drift falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            step()  # takes the cache back from the last contender
            start = time.process_time()
            for _ in range(STEPS_A_ROUND):
                step()
            times[name].append((time.process_time() - start) / STEPS_A_ROUND)
    return {name: statistics.median(taken) for name, taken in times.items()}


def peak_bytes(method: str, values: dict[str, Any], steps: int) -> int:
    """The peak of this whole process, PyTorch included, after a trial with a score and a checkpoint."""
    torch.set_num_threads(1)
    task = Newsgroups()
    learner = task.learner(Pack([task.configure(method, values)]))
    for _ in range(steps):
        learner.advance()
    task.validate(learner)
    with tempfile.TemporaryFile() as file:
        torch.save(learner.save(0), file)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    torch.set_num_threads(1)
    task = Newsgroups()
    # Memory comes first: a child's peak starts from its parent's.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pool.apply(peak_bytes, ("bome", {}, 0))  # fills the data cache
        for method, values, steps in TRIALS:
            peak = pool.apply(peak_bytes, (method, values, steps)) / 2**30
            estimate = task.memory(task.configure(method, values), rows=1) / 2**30
            print(f"{method} {values}: peak {peak:.2f} GiB; estimate without PyTorch {estimate:.2f} GiB")

    pack = Pack([task.configure("bome")])
    seconds = seconds_a_step(
        {
            "closed form": task.learner(pack).advance,
            "closed form, features not merged": Newsgroups(merge_duplicates=False).learner(pack).advance,
            "lean hand-written autograd": LeanBome().step,
            "Problem.from_functions": through_autograd(pack).advance,
        }
    )
    for name, taken in seconds.items():
        print(f"{name:34}{taken * 1000:7.1f} ms a step {taken / seconds['closed form']:6.1f}×")


if __name__ == "__main__":
    main()
