"""How near retraining comes to an exact solve on a convex task, and what it costs beside a trial.

Each method learns v's with step sizes drawn over several decades, as a search would try them.
"""

import argparse
import random
import time
from dataclasses import replace

import torch
from torch import Tensor

from bisweep.methods import Objective
from bisweep.tasks import TASKS, BilevelLearner, Pack, Task
from bisweep.tasks.base import CPU
from bisweep.tasks.cleaning.objective import CrossEntropy
from bisweep.tasks.hypergradient import minimise
from bisweep.tasks.regularization.objective import regularization_problem
from bisweep.tasks.regularization.sparse import SparseRows


def in_float64(task: Task, learner: BilevelLearner) -> Objective:
    """The learner's g."""
    if task.family == "cleaning":
        prepared = task.prepared(0)
        train = prepared.splits.train
        features = prepared.scale.features(train.features.double(), CPU)
        return CrossEntropy(features, train.labels, prepared.splits.classes, weighted=True, ridge=task.ridge)
    x, labels = learner.data.train.x, learner.data.train.labels
    rows = SparseRows(replace(x, entries=x.entries.double()), labels, CPU)
    return regularization_problem(rows, rows, learner.data.columns.copies.double()).inner


def measure(task: Task, method: str, configs: int, cost: float) -> tuple[float, float, float, Tensor]:
    """The seconds of a pack's trial and of its retraining, that one's passes, and its errors."""
    usual, draw = task.configure(method), random.Random(method).uniform
    rates = (
        {"inner_lr": usual.inner_lr * 10 ** draw(-1, 0.5), "outer_lr": usual.outer_lr * 10 ** draw(-1, 3)}
        for _ in range(configs)
    )
    learner = task.learner(Pack([task.configure(method, settings) for settings in rates]))
    started = time.process_time()
    for point in range(1, task.curve_points + 1):
        while learner.meter.total < cost * learner.rows_per_pass * point / task.curve_points:
            learner.advance()
        task.validate(learner)
    trained = time.process_time()
    retrained = task.retrained(learner, *task.retraining())
    found = task.validate(retrained)["val2_loss"]
    seconds = trained - started, time.process_time() - trained

    exact = minimise(in_float64(task, learner), retrained.state.v.double(), retrained.state.theta.double())
    retrained.state = retrained.state.update(theta=exact.float())
    errors = (found / task.validate(retrained)["val2_loss"] - 1).abs()[~learner.diverged()]
    return *seconds, retrained.meter.total / learner.rows_per_pass, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="a cleaning task, or regularization-20news")
    parser.add_argument("--methods", default="bome,itd,aid_cg,penalty,soba,sama")
    parser.add_argument("--configs", type=int, default=16, help="in each method's pack")
    parser.add_argument("--cost", type=float, default=500, help="the passes of a trial")
    options = parser.parse_args()
    torch.set_num_threads(1)
    task = TASKS[options.task]()
    task.prepare()

    print("| Method | Passes | Share of the trial's time | Largest error |\n| --- | --- | --- | --- |")
    results = []
    for method in options.methods.split(","):
        results.append(measure(task, method, options.configs, options.cost))
        trial, retraining, passes, errors = results[-1]
        worst = f"{errors.max():.2%}" if len(errors) else "all diverged"
        print(f"| {method} | {passes:.0f} | {retraining / trial:.0%} | {worst} |", flush=True)
    trials, retrainings, _, parts = zip(*results, strict=True)
    errors = torch.cat(parts)
    share, near = sum(retrainings) / sum(trials), int((errors < 0.01).sum())
    print(f"Retraining adds {share:.0%}. Within 1% in {near} of {len(errors)}.")


if __name__ == "__main__":
    main()
