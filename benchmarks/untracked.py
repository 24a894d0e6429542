"""Carries a sweep out in this process with no MLflow, for the benchmarks that need thousands of searches."""

from contextlib import closing
from pathlib import Path

from bisweep.orchestrator import Results
from bisweep.orchestrator.analysis.searches import in_doubt
from bisweep.orchestrator.execution.local import LocalExecutor
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.search.protocol import Protocol, setup_for
from bisweep.orchestrator.search.study import quiet_optuna
from bisweep.orchestrator.store.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.store.folder import write_spec
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.training.packing import Packer, Placement


def carry_out(plan: Plan, folder: Path) -> Results:
    """Run the plan in a folder, going on from whatever that already has."""
    folder.mkdir(parents=True, exist_ok=True)
    plan.task.prepare()
    write_spec(folder, spec := plan.spec)
    checkpoints = Checkpoints(*open_storage(str(folder / "storage")))
    with closing(Ledger(folder)) as ledger, quiet_optuna():
        protocol = Protocol(
            plan,
            ledger,
            read_scores=lambda: {
                run.key: spec.criterion.of(run) for run in ledger.runs() if run.status == "finished"
            },
            in_doubt=lambda counts: in_doubt(spec, ledger.runs(), counts),
            open_test=lambda: None,
        )
        setup = setup_for(plan, checkpoints)
        queue = JobQueue(protocol.phases(), ledger, checkpoints, spec.criterion)
        queue.start(Packer(plan.task, setup.kinds, plan.budget, Placement("cpu", 1, 2**32)))
        LocalExecutor(plan.options).run(queue, setup, print)
    return Results(folder)
