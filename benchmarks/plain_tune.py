"""The yardstick for a whole sweep: what a competent user would write without bisweep.

Ray Tune with `OptunaSearch`, one configuration a trial, a lean autograd step, every core in use, actors
reused, and MLflow logging. It searches the same grid as `bisweep sweep TASK --methods METHOD --space quick`,
and writes its winner to OUT/winner.json. It takes its splits and start from bisweep's cache, so neither
side pays to build them.
"""

import argparse
import inspect
import json
import os
from pathlib import Path
from typing import Any

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PYTHONPATH": str(Path(__file__).resolve().parent),  # Ray's workers import the lean steps
}

import ray
import torch
from lean_cleaning import LeanAidCg, LeanBome, load
from lean_newsgroups import LeanBome as LeanNewsgroupsBome
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from bisweep.search_spaces import load_space
from bisweep.tasks import TASKS

REPORTS = 30


def lean_class(task: str, method: str) -> Any:
    if task == "regularization-20news":
        return LeanNewsgroupsBome
    return {"bome": LeanBome, "aid_cg": LeanAidCg}[method]


def lean_data(task: str, method: str) -> tuple[Any, ...]:
    return () if lean_class(task, method) is LeanNewsgroupsBome else (load(TASKS[task]()),)


class Trial(tune.Trainable):
    def setup(self, config: dict[str, Any], task: str, method: str, steps: int) -> None:  # type: ignore[override]
        torch.set_num_threads(1)
        self.kind, self.steps = lean_class(task, method), steps
        self.data = lean_data(task, method)
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.learner, self.taken = self.kind(*self.data, **config), 0
        return True

    def step(self) -> dict[str, Any]:
        for _ in range(min(max(1, self.steps // REPORTS), self.steps - self.taken)):
            self.learner.step()
            self.taken += 1
        return self.learner.validate() | {"step": self.taken, "done": self.taken == self.steps}


def grid(task: str, method: str) -> list[dict[str, Any]]:
    space = load_space(TASKS[task], "quick").for_method(method, TASKS[task].configure(method), grid=True)
    wanted = inspect.signature(lean_class(task, method)).parameters
    return [
        {name: value for name, value in space.configuration(point).values().items() if name in wanted}
        for point in space.grid()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("method")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--asha", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    out, task = arguments.out.resolve(), TASKS[arguments.task]
    out.mkdir(parents=True)
    mode = "max" if task.maximise else "min"

    points = grid(arguments.task, arguments.method)
    space = {name: tune.choice(sorted({point[name] for point in points})) for name in points[0]}
    asha = ASHAScheduler(
        "step", max_t=arguments.steps, grace_period=arguments.steps // 10, reduction_factor=3
    )
    ray.init(address="local", include_dashboard=False, object_store_memory=2**28, log_to_driver=False)
    analysis = tune.run(
        tune.with_parameters(Trial, task=arguments.task, method=arguments.method, steps=arguments.steps),
        config=space,
        search_alg=OptunaSearch(points_to_evaluate=points),
        num_samples=len(points),
        scheduler=asha if arguments.asha else None,
        metric=task.criterion,
        mode=mode,
        reuse_actors=True,
        callbacks=[MLflowLoggerCallback(f"sqlite:///{out}/mlflow.db", experiment_name="plain")],
        storage_path=str(out),
        verbose=0,
    )
    winner = {"settings": analysis.best_config, "criterion": analysis.best_result[task.criterion]}
    (out / "winner.json").write_text(json.dumps(winner))


if __name__ == "__main__":
    main()
