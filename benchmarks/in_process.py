"""A sweep's search without Ray or MLflow, for benchmarks that judge the search itself."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from optuna.storages import InMemoryStorage

from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.trial import Run
from bisweep.orchestrator.search import rounds
from bisweep.orchestrator.search.selection import select
from bisweep.orchestrator.search.study import quiet_optuna
from bisweep.orchestrator.training.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training.jobs import Job, work
from bisweep.orchestrator.training.loop import Setup
from bisweep.orchestrator.training.packing import Packer, Placement


def search(plan: Plan, fresh_seeds: Sequence[int] = ()) -> list[Run]:
    """Every run of a plan of one method. Its winner is marked, and then repeated on the fresh seeds."""
    (group,), task = plan.spaces, plan.task
    task.prepare()
    with TemporaryDirectory() as folder, closing(Ledger(Path(folder))) as ledger, quiet_optuna():

        def stage() -> rounds.Stage:
            yield from rounds.search(plan, group, ledger, InMemoryStorage(), Options())
            finished = [run for run in ledger.runs() if run.status == "finished"]
            winners = select(finished, {run.key: criterion(plan, run) for run in finished}, plan.outline)
            ledger.mark_winners(winners)
            yield Job(
                ledger.add([run.again("confirm", seed) for run in winners.values() for seed in fresh_seeds])
            )

        checkpoints = Checkpoints(*open_storage(folder))
        setup = Setup(task, plan.kinds(), plan.budget, checkpoints=checkpoints)
        packer = Packer(task, plan.kinds(), Placement("cpu", 1, 2**32))
        queue = JobQueue(iter([[stage()]]), ledger, packer, checkpoints, task.criterion)
        while job := queue.take():
            queue.record(job, [update for news in work(job, setup) for update in news])
            queue.complete(job)
        return ledger.runs()


def criterion(plan: Plan, run: Run) -> float:
    value = run.metrics.get(plan.task.criterion)
    return value if run.status == "finished" and value is not None else math.inf
