"""The cost of CTN + BOME beside that of CTN + ITD, on a whole Permuted MNIST stream and one thread.

The runs take turns, task by task, so that other work on the machine slows them alike. The stream is of
validation tasks, so test stays closed.
"""

import argparse
import resource
import time

import torch

from bisweep.tasks import Pack
from bisweep.tasks.continual.pmnist import PermutedMnist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--methods", default="itd,bome", help="the first is the yardstick")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    task = PermutedMnist(validation_tasks=arguments.tasks)
    task.prepare()
    learners = {name: task.learner(Pack([task.configure(name)])) for name in arguments.methods.split(",")}
    seconds = dict.fromkeys(learners, 0.0)
    for step in range(arguments.tasks):
        # Whoever goes first also pays for the kernels compiled for this task's batch sizes.
        for name in list(learners)[:: -1 if step % 2 else 1]:
            started = time.process_time()
            learners[name].advance()
            seconds[name] += time.process_time() - started

    yardstick = next(iter(seconds.values()))
    print("| CTN + | CPU seconds | Ratio | Gradient passes | H u passes | J u passes | ACC, % |")
    print("| --- " * 7 + "|")
    for name, learner in learners.items():
        meter, accuracy = learner.meter, task.validate(learner)["val2_acc"].item()
        counts = (meter.gradient, meter.hessian, meter.mixed)
        passes = " | ".join(f"{rows / learner.rows_per_pass:.1f}" for rows in counts)
        times = f"{seconds[name]:.1f} | {seconds[name] / yardstick:.2f}"
        print(f"| {name} | {times} | {passes} | {100 * accuracy:.1f} |")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\nPeak memory of the process: {peak:.2f} GiB")


if __name__ == "__main__":
    main()
