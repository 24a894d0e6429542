"""A five-method `bisweep compare` on the digits, against its own trials run as plain Ray Tune.

    python benchmarks/plain_compare.py

The plain side has `OptunaSearch`, one configuration a trial, derivatives by autograd, every core in use,
actors reused, and Ray's MLflow callback. It scores each trial as often as bisweep does. It runs no
confirmation, no final runs and no report, all of which bisweep's time includes.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import plain_tune  # sets Ray's environment, so it comes first
import ray
import torch
from lean_cleaning import inner_value
from ray import tune
from sweeps import timed

from bisweep.methods import METHODS, Problem, solve
from bisweep.orchestrator.search.protocol import FEW_CURVE_POINTS
from bisweep.tasks import TASKS

TASK = "cleaning-digits"


class Trial(tune.Trainable):
    def setup(self, config: dict[str, Any], trials: list[dict[str, Any]]) -> None:  # type: ignore[override]
        torch.set_num_threads(1)
        self.trials, self.data = trials, plain_tune.load(TASKS[TASK]())
        train, val1 = self.data.train, self.data.validation1

        def losses(split: Any, theta: torch.Tensor, rows: Any) -> torch.Tensor:
            return type(split)(split.x[:, rows], split.y[rows]).losses(theta)

        self.problem = Problem.from_functions(
            lambda v, theta, rows: losses(val1, theta, rows).mean(),
            lambda v, theta, rows: inner_value(v[rows], theta, losses(train, theta, rows)),
            lambda v: v.clamp(0, 1),
            outer_rows=len(val1.y),
            inner_rows=len(train.y),
        )
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        trial = self.trials[config["trial"]]
        self.method, self.left = METHODS[trial["method"]](**trial["settings"]), trial["steps"]
        self.stride = math.ceil(self.left / FEW_CURVE_POINTS)
        self.start = {"v0": torch.full(self.data.train.y.shape, 0.5), "theta0": self.data.theta0}
        return True

    def step(self) -> dict[str, Any]:
        result = solve(self.method, self.problem, steps=min(self.stride, self.left), **self.start)
        self.start, self.left = {"resume": result}, self.left - self.stride
        return {"val2_loss": float(self.data.validation2.losses(result.theta).mean()), "done": self.left <= 0}


def replay(result: Path, out: Path) -> None:
    trials = json.loads(result.read_text())["trials"]
    out.mkdir()
    ray.init(address="local", include_dashboard=False, object_store_memory=2**28, log_to_driver=False)
    tune.run(
        tune.with_parameters(Trial, trials=trials),
        config={"trial": tune.randint(0, len(trials))},
        search_alg=plain_tune.OptunaSearch(points_to_evaluate=[{"trial": n} for n in range(len(trials))]),
        num_samples=len(trials),
        metric="val2_loss",
        mode="min",
        reuse_actors=True,
        callbacks=[plain_tune.MLflowLoggerCallback(f"sqlite:///{out}/mlflow.db", experiment_name="plain")],
        storage_path=str(out),
        verbose=0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", default="96")
    parser.add_argument("--cost", default="500")
    parser.add_argument("--replay", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.replay:
        return replay(options.replay, options.out)

    command = f"-m bisweep compare {TASK} --methods bome,aid_cg,aid_fp,itd,f2sa --seeds 3".split()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "compared")
        ours, _ = timed([*command, "--trials", options.trials, "--cost", options.cost], folder)
        result = json.loads((path := folder / TASK / "result.json").read_text())
        print(
            f"bisweep: {ours:.0f} s; its steps took {result['training_seconds']:.0f} s of one core",
            flush=True,
        )
        print({name: round(each["test"]["loss"]["mean"], 3) for name, each in result["winners"].items()})
        print(f"{len(result['warnings'])} warnings")
        plain, _ = timed([str(Path(__file__).resolve()), "--replay", str(path)], Path(scratch, "plain"))
    print(f"plain Tune: {plain:.0f} s, which is {plain / ours:.1f} times as long")


if __name__ == "__main__":
    main()
