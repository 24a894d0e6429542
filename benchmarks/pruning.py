"""Does pruning keep the winner?

Trains each grid in full, then replays the sweep's own pruning decisions on the curves. A row does not
depend on its pack-mates, so the replay is what a pruned sweep would do. Curves are kept under --out, and a
repeated command trains only the missing ones.

    python benchmarks/pruning.py cleaning-digits:bome,itd:0,1 cleaning-mnist:bome:0 --steps 300
"""

import argparse
import json
from pathlib import Path

import torch

from bisweep.orchestrator.model.budget import RUNGS
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.model.run import CurvePoint, Run
from bisweep.orchestrator.planning.plan import Plan, make_plan
from bisweep.orchestrator.search.pruning import survivors
from bisweep.orchestrator.search.strategies import strategy_for
from bisweep.orchestrator.training.jobs import Job, work
from bisweep.orchestrator.training.packing import Packer, Placement
from bisweep.orchestrator.training.setup import Setup

Curves = list[list[CurvePoint]]


def train_in_full(plan: Plan, runs: list[Run]) -> Curves:
    plan.task.prepare()
    curves: dict[str, list[CurvePoint]] = {run.key: [] for run in runs}
    setup = Setup(plan.task, plan.kinds(), plan.budget)
    for job in Packer(plan.task, plan.kinds(), plan.budget, Placement("cpu", 1, 2**32)).cut(Job(runs)):
        for news in work(job, setup):
            for update in news:
                curves[update.key] += update.points
    return list(curves.values())


def replay(plan: Plan, runs: list[Run], curves: Curves) -> tuple[float, float, float]:
    """The full search's best criterion, the pruned search's, and the share of the work that it did."""
    task, steps = plan.task, int(plan.budget.amount)
    values = {
        run.key: [(step, value) for step, row in curve if (value := row[task.criterion]) is not None]
        for run, curve in zip(runs, curves, strict=True)
    }
    alive, spent, start = runs, 0.0, 0.0
    for rung, share in enumerate(RUNGS):
        spent, start, step = spent + len(alive) * (share - start), share, plan.budget.share(share)
        alive = [run for run in alive if values[run.key][-1][0] >= step]
        at_rung = {run.key: dict(values[run.key])[int(step)] for run in alive}
        alive.sort(key=lambda run: at_rung[run.key], reverse=task.maximise)
        alive = alive[: survivors(len(alive), rung)]
    spent += len(alive) * (1 - start)

    def best(among: list[Run]) -> float:
        ends = [values[run.key][-1][1] for run in among if values[run.key][-1][0] == steps]
        return (max if task.maximise else min)(ends, default=float("nan"))

    return best(runs), best(alive), spent / len(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="TASK:METHODS:SEEDS")
    parser.add_argument("--space", default="quick")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("sweeps/pruning"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    print("| Task | Method | Seed | Trials | Full | Pruned | Worse by | Work |\n" + "| --- " * 8 + "|")
    kept = []
    for task, methods, seeds in (case.split(":") for case in arguments.cases):
        for method, seed in ((name, int(seed)) for name in methods.split(",") for seed in seeds.split(",")):
            plan = make_plan(task, Options(methods=[method], space=arguments.space, steps=arguments.steps))
            runs = [
                Run("search", method, method, run.settings, seed)
                for run in strategy_for(plan, method).propose([])
            ]
            path = arguments.out / f"{task}-{arguments.space}-{method}-{seed}-{arguments.steps}.json"
            if not path.exists():
                path.write_text(json.dumps(train_in_full(plan, runs)))
            full, pruned, share = replay(plan, runs, json.loads(path.read_text()))
            loss = abs(pruned / full - 1)
            kept.append(loss <= 0.01)
            figures = f"{full:.4f} | {pruned:.4f} | {loss:.1%} | {share:.0%}"
            print(f"| {task} | {method} | {seed} | {len(runs)} | {figures} |", flush=True)
    print(f"\nWithin 1% in {sum(kept)} of {len(kept)}")


if __name__ == "__main__":
    main()
