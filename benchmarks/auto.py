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
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from optuna.storages import InMemoryStorage

from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.plan import Plan, make_plan
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.trial import Run
from bisweep.orchestrator.search import rounds, sampling
from bisweep.orchestrator.search.selection import select
from bisweep.orchestrator.search.study import quiet_optuna
from bisweep.orchestrator.training.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training.jobs import Job, work
from bisweep.orchestrator.training.loop import Setup
from bisweep.orchestrator.training.packing import Packer, Placement

PAIRS = [
    "cleaning-digits:bome,aid_cg,aid_fp,itd,bsg1,bvfsm:100",
    "cleaning-digits:soba:20",
    "quadratic:bome,aid_cg,itd:500",
    "toy-coreset:bome:500",
    "toy-minimax:bome:500",
]
FRESH_SEEDS = range(10, 15)


def fresh_score(plan: Plan) -> float:
    """Searches for one method in this process, and returns its winner's mean criterion on the fresh seeds."""
    (group,), task = plan.spaces, plan.task
    task.prepare()

    def score(run: Run) -> float:
        return run.metrics[task.criterion] if run.status == "finished" else math.inf

    with TemporaryDirectory() as folder, closing(Ledger(Path(folder))) as ledger, quiet_optuna():

        def stage() -> rounds.Stage:
            yield from rounds.search(plan, group, ledger, InMemoryStorage(), Options())
            scores = {run.key: score(run) for run in ledger.runs() if run.status == "finished"}
            for winner in select(ledger.runs(), scores, plan.outline).values():
                yield Job(ledger.add([winner.again("confirm", seed) for seed in FRESH_SEEDS]))

        checkpoints = Checkpoints(*open_storage(folder))
        setup = Setup(task, plan.kinds(), plan.budget, checkpoints=checkpoints)
        packer = Packer(task, plan.kinds(), Placement("cpu", 1, 2**32))
        queue = JobQueue(iter([[stage()]]), ledger, packer, checkpoints, task.criterion)
        while job := queue.take():
            queue.record(job, [update for news in work(job, setup) for update in news])
            queue.complete(job)
        return statistics.fmean(
            [score(run) for run in ledger.runs() if run.seed in FRESH_SEEDS] or [math.inf]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", nargs="+", default=PAIRS, metavar="TASK:METHODS:PASSES")
    parser.add_argument("--trials", type=int, default=96)
    parser.add_argument("--out", type=Path, default=Path("sweeps/auto"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    sampling.LARGEST_BLOCK = sampling.BLOCK  # so that the random search draws many whole numbers too

    def kept(task: str, method: str, cost: str, search: str, trials: int) -> float:
        path = arguments.out / f"{task}-{method}-{cost}-{search}-{trials}.json"
        if not path.exists():
            options = Options(methods=[method], space="auto", cost=float(cost), search=search, trials=trials)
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
