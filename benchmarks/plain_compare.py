"""A five-method `bisweep compare` on the digits, against its own trials run as plain Ray Tune.

    python benchmarks/plain_compare.py

The plain side has `OptunaSearch`, one configuration a trial, derivatives by autograd, every core in use,
actors reused, and Ray's MLflow callback. It scores each trial as often as bisweep does, and retrains θ with
torch's L-BFGS. It runs no confirmation, no final runs, no controls and no report, all of which bisweep's time
includes. With --share, it runs a random share of the trials, and their time is scaled up.
"""

import argparse
import json
import math
import random
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import plain_tune  # sets Ray's environment, so it comes first
import ray
import torch
from lean_cleaning import Data, inner_value, load
from ray import tune
from sweeps import timed

from bisweep.methods import METHODS, Problem, solve
from bisweep.orchestrator.search.protocol import FEW_CURVE_POINTS
from bisweep.tasks import TASKS

TASK = "cleaning-digits"


def problem_of(seed: int) -> tuple[Data, Problem]:
    data = load(TASKS[TASK](), seed)

    def losses(split: Any, theta: torch.Tensor, rows: Any) -> torch.Tensor:
        return type(split)(split.x[:, rows], split.y[rows]).losses(theta)

    return data, Problem.from_functions(
        lambda v, theta, rows: losses(data.validation1, theta, rows).mean(),
        lambda v, theta, rows: inner_value(v[rows], theta, losses(data.train, theta, rows)),
        lambda v: v.clamp(0, 1),
        outer_rows=len(data.validation1.y),
        inner_rows=len(data.train.y),
    )


def retrained(data: Data, v: torch.Tensor) -> torch.Tensor:
    theta = data.theta0.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([theta], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := inner_value(v, theta, data.train.losses(theta))).backward()
        return loss

    optimizer.step(closure)
    return theta.detach()


class Trial(tune.Trainable):
    def setup(self, config: dict[str, Any], trials: list[dict[str, Any]]) -> None:  # type: ignore[override]
        torch.set_num_threads(1)
        self.trials, self.problem_of = trials, cache(problem_of)  # Ray cannot ship a cached function
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        trial = self.trials[config["trial"]]
        self.data, self.problem = self.problem_of(trial["seed"])
        self.method, self.left = METHODS[trial["method"]](**trial["settings"]), trial["steps"]
        self.stride = math.ceil(self.left / FEW_CURVE_POINTS)
        self.start = {"v0": torch.full(self.data.train.y.shape, 0.5), "theta0": self.data.theta0}
        return True

    def step(self) -> dict[str, Any]:
        result = solve(self.method, self.problem, steps=min(self.stride, self.left), **self.start)
        self.start, self.left = {"resume": result}, self.left - self.stride
        done = self.left <= 0
        theta = retrained(self.data, result.v) if done and result.v.isfinite().all() else result.theta
        return {"val2_loss": float(self.data.validation2.losses(theta).mean()), "done": done}


def replay(result: Path, out: Path, share: float) -> None:
    """Run a share of the trials, and write how long that took from the start of the first."""
    trials = json.loads(result.read_text())["trials"]
    trials = random.Random(0).sample(trials, round(share * len(trials)))
    out.mkdir()
    ray.init(address="local", include_dashboard=False, object_store_memory=2**28, log_to_driver=False)
    analysis = tune.run(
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
    ends = analysis.results_df
    span = ends["timestamp"].max() - (ends["timestamp"] - ends["time_total_s"]).min()
    (out / "span").write_text(str(span))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", default="48")
    parser.add_argument("--share", type=float, default=1.0, help="of the trials, for the plain side")
    parser.add_argument("--cost", default="500")
    parser.add_argument("--replay", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.replay:
        return replay(options.replay, options.out, options.share)

    command = (
        f"-m bisweep compare {TASK} --methods bome,aid_cg,aid_fp,itd,f2sa --searches 4 --seeds 3".split()
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "compared")
        ours, _ = timed([*command, "--trials", options.trials, "--cost", options.cost], folder)
        result = json.loads((path := folder / TASK / "result.json").read_text())
        print(
            f"bisweep: {ours:.0f} s; its steps took {result['training_seconds']:.0f} s of one core",
            flush=True,
        )
        script = [str(Path(__file__).resolve()), "--replay", str(path), "--share", str(options.share)]
        plain, _ = timed(script, Path(scratch, "plain"))
        plain += (1 / options.share - 1) * float(Path(scratch, "plain", "span").read_text())
    print(f"plain Tune: {plain:.0f} s, which is {plain / ours:.1f} times as long")


if __name__ == "__main__":
    main()
