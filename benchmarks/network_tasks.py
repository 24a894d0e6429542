"""Two runs that are too long to search, with settings that were chosen on validation 2 beforehand.

`omniglot` trains a wider few-shot network, and `lora` weighs the sources of distilgpt2.

    python benchmarks/network_tasks.py omniglot
"""

import argparse
import time

import torch

from bisweep.allocator import keep_freed_memory
from bisweep.methods import Settings
from bisweep.tasks import TASKS, Learner, Pack, Task

OMNIGLOT = {"width": 32, "episodes": 10000, "val2_episodes": 200, "test_episodes": 1000}
#: ITD's settings, as they won the comparison at the small size.
OMNIGLOT_WINNER = {"inner_lr": 2.24, "outer_lr": 0.0035}
LORA = {"model": "distilbert/distilgpt2", "scored_windows": 96}
LORA_SETTINGS = {"batch_size": 12, "inner_lr": 0.003}


def trained(task: Task, method: Settings, steps: int) -> Learner:
    """Train one configuration directly. A sweep would train it twice before it opened test."""
    task.prepare()
    learner, started = task.learner(Pack([method])), time.perf_counter()
    for step in range(steps):
        learner.progress = step / steps
        learner.advance()
    print(f"{steps} steps took {time.perf_counter() - started:.0f} s")
    return learner


def show(label: str, task: Task, learner: Learner) -> None:
    scores = task.validate(learner) | {f"test_{name}": score for name, score in task.test(learner).items()}
    figures = ", ".join(f"{name} {float(score):.4f}" for name, score in scores.items())
    print(f"{label}: {figures}", flush=True)


def omniglot(steps: int = 8000) -> None:
    """Train one v, and score it with new heads of one shot and of five."""
    tasks = {shots: TASKS["fewshot-omniglot"].create(OMNIGLOT | {"shots": shots}) for shots in (1, 5)}
    method = tasks[1].configure("itd", OMNIGLOT_WINNER)
    state = trained(tasks[1], method, steps).save(0)
    for shots, task in tasks.items():
        learner = task.learner(Pack([method]))
        learner.load([state])
        show(f"5-way {shots}-shot", task, learner)


def lora(steps: int = 40) -> None:
    task = TASKS["reweighting-lm"].create(LORA)
    for label, outer_lr in (("learned", 0.2), ("uniform", 0.0)):
        method = task.configure("scalebio", LORA_SETTINGS | {"outer_lr": outer_lr})
        show(label, task, trained(task, method, steps))


def main() -> None:
    runs = {"omniglot": omniglot, "lora": lora}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=runs)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    runs[arguments.what](*([arguments.steps] if arguments.steps else []))


if __name__ == "__main__":
    main()
