"""Does the space `auto` tune as well as a random search that is ten times as large?

Both search the same ranges, confirm their best trials and choose a winner. The winners are judged on
validation 2 of five seeds that neither has seen. Scores are kept under --out, so a repeated command goes on
where it stopped.

    python benchmarks/auto.py
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from untracked import carry_out

from bisweep import run
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import Plan, make_plan
from bisweep.orchestrator.search import strategies

PAIRS = [
    "cleaning-digits:bome,aid_cg,aid_fp,itd,bsg1,bvfsm:100",
    "cleaning-digits:soba:20",
    "quadratic:bome,aid_cg,itd:500",
    "toy-coreset:bome:500",
    "toy-minimax:bome:500",
]
FRESH_SEEDS = range(10, 15)


def fresh_score(plan: Plan) -> float:
    """Search for one method, and return its winner's mean criterion on the fresh seeds."""
    with TemporaryDirectory() as folder:
        (winner,) = carry_out(plan, Path(folder)).winners().values()
    if winner is None:
        return math.inf
    trials = (
        run(plan.task.name, winner.method, winner.settings, cost=plan.cost, seed=seed) for seed in FRESH_SEEDS
    )
    return statistics.fmean(
        trial["metrics"][plan.task.criterion] if trial["status"] == "finished" else math.inf
        for trial in trials
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", nargs="+", default=PAIRS, metavar="TASK:METHODS:PASSES")
    parser.add_argument("--trials", type=int, default=96)
    parser.add_argument("--out", type=Path, default=Path("sweeps/auto"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    strategies.LARGEST_BLOCK = strategies.BLOCK  # so that the random search draws many whole numbers too

    def kept(task: str, method: str, cost: str, search: str, trials: int) -> float:
        path = arguments.out / f"{task}-{method}-{cost}-{search}-{trials}.json"
        if not path.exists():
            options = Options(
                methods=[method], space="auto", cost=float(cost), search=search, trials=trials, seeds=0
            )
            path.write_text(json.dumps(fresh_score(make_plan(task, options))))
        return json.loads(path.read_text())

    print("| Task | Method | Passes | `auto` | Random, ten times the trials |\n" + "| --- " * 5 + "|")
    close = []
    for task, methods, cost in (pair.split(":") for pair in arguments.pairs):
        for method in methods.split(","):
            auto = kept(task, method, cost, "tpe", arguments.trials)
            random = kept(task, method, cost, "random", 10 * arguments.trials)
            close.append(auto <= 1.05 * random)
            print(f"| {task} | {method} | {cost} | {auto:.3g} | {random:.3g} |", flush=True)
    print(f"\nWithin 5% in {sum(close)} of {len(close)}")


if __name__ == "__main__":
    main()
