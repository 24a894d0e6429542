"""`--dry-run`: the configurations of a sweep, and its time and memory from a few measured steps."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch

from bisweep.orchestrator.execution.local import LocalExecutor
from bisweep.orchestrator.model.budget import Budget, Spending
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.planning.preflight import drop_unsupported_methods
from bisweep.orchestrator.search.protocol import expected_runs
from bisweep.orchestrator.search.strategies import strategy_for
from bisweep.orchestrator.search.study import quiet_optuna
from bisweep.orchestrator.training.devices import threads
from bisweep.orchestrator.training.jobs import Job
from bisweep.orchestrator.training.packing import Packer
from bisweep.tasks import Pack

MEASURED_SECONDS = 0.3
#: Ray's own processes and MLflow, as measured on a small sweep.
OVERHEAD_BYTES = 2**30


def estimate(plan: Plan, leave_out: bool = False) -> dict[str, Any]:
    """The first round's configurations, and what the fewest and the most searches would take on this machine.

    Start-up, scoring, retraining and the controls are left out.
    """
    plan.task.prepare()
    plan, _ = drop_unsupported_methods(plan, leave_out)
    placement = LocalExecutor(plan.options).placement(plan.task)
    packer, device = (
        Packer(plan.task, plan.kinds(), plan.budget, placement),
        torch.device(placement.device_type),
    )
    process_bytes, counts = psutil.Process().memory_info().rss, [look.searches for look in plan.spec.looks]

    configurations, seconds, pack_bytes = [], dict.fromkeys(counts, 0.0), 0
    with threads(plan.options.threads), quiet_optuna():
        for group, space in plan.spaces.items():
            runs = strategy_for(plan, group).propose([])
            configurations += [
                {"method": run.method, "group": group, "settings": run.settings} for run in runs
            ]
            timed: dict[object, float] = {}
            packed = 0.0
            for job in packer.cut(replace(Job(runs), siblings=counts[0])):
                shape = tuple(space.defaults.create(job.runs[0].settings).shared_values().items())
                timed[shape] = timed.get(shape) or _seconds_per_run(plan, job.runs, device)
                packed += timed[shape] * len(job.runs) / len(runs)
                pack_bytes = max(pack_bytes, packer.memory(job.runs))
            alone = (
                _seconds_per_run(plan, [runs[len(runs) // 2]], device, final=True) if plan.spec.seeds else 0.0
            )
            for count in counts:
                in_packs, on_their_own = expected_runs(plan, group, count)
                seconds[count] += (in_packs * packed + on_their_own * alone) / placement.slots
    return {
        "task": plan.task.name,
        "trials": counts[0] * sum(group.trials for group in plan.spec.groups.values()),
        "configurations": configurations,
        "workers": placement.slots,
        "seconds": seconds[counts[0]],
        "most_seconds": seconds[counts[-1]],
        "memory_bytes": OVERHEAD_BYTES + process_bytes + placement.slots * (process_bytes + pack_bytes),
    }


def _seconds_per_run(plan: Plan, runs: Sequence[Run], device: torch.device, final: bool = False) -> float:
    kind = plan.kinds()[runs[0].method]
    learner = plan.task.learner(Pack([kind.create(run.settings) for run in runs], device=device, final=final))
    if not learner.length:
        learner.advance()  # the first step is slower than the rest
    steps, rows_before, started = 0, learner.meter.total, time.perf_counter()
    while steps == 0 or (time.perf_counter() - started < MEASURED_SECONDS and not learner.length):
        learner.advance()
        learner.diverged().any().item()  # waits for a GPU
        steps += 1
    spent = Spending(
        steps,
        max(learner.meter.total - rows_before, 1) / learner.rows_per_pass,
        time.perf_counter() - started,
    )
    budget = Budget(learner.length) if learner.length else plan.budget
    return spent.seconds * budget.amount / budget.measure(spent) / len(runs)
