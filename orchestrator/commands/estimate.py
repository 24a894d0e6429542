"""`--dry-run`: the configurations of a sweep, and its time and memory from a few measured steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from bisweep import pauses
from bisweep.orchestrator.commands.compiling import Choice, choose_for
from bisweep.orchestrator.execution.local import LocalExecutor
from bisweep.orchestrator.model.budget import Budget, Spending
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.planning.preflight import drop_unsupported_methods
from bisweep.orchestrator.planning.resume import stored_spec
from bisweep.orchestrator.search.protocol import expected_runs
from bisweep.orchestrator.search.strategies import strategy_for
from bisweep.orchestrator.search.study import quiet_optuna
from bisweep.orchestrator.training.devices import threads
from bisweep.orchestrator.training.jobs import Job
from bisweep.orchestrator.training.packing import Packer
from bisweep.tasks import Pack
from bisweep.tasks.base import Replaying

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
    packer, choice = Packer(plan.task, plan.kinds(), plan.budget, placement), _choice(plan)
    timer = _Timer(plan, torch.device(placement.device_type), choice.replaying)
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
                timed[shape] = timed.get(shape) or timer.seconds_per_run(job.runs)
                packed += timed[shape] * len(job.runs) / len(runs)
                pack_bytes = max(pack_bytes, packer.memory(job.runs))
            alone = timer.seconds_per_run([runs[len(runs) // 2]], final=True) if plan.spec.seeds else 0.0
            for count in counts:
                trials, confirming, final = expected_runs(plan, group, count)
                seconds[count] += ((trials + confirming) * packed + final * alone) / placement.slots
    return {
        "task": plan.task.name,
        "trials": counts[0] * sum(group.trials for group in plan.spec.groups.values()),
        "configurations": configurations,
        "workers": placement.slots,
        "seconds": seconds[counts[0]],
        "most_seconds": seconds[counts[-1]],
        "memory_bytes": OVERHEAD_BYTES + process_bytes + placement.slots * (process_bytes + pack_bytes),
        "compile": {
            "steps": "plain"
            if not choice.replaying
            else "compiled"
            if choice.replaying.compiled
            else "traced",
            "reasons": [*filter(None, [choice.reason]), *sorted(timer.reasons)],
        },
    }


def _choice(plan: Plan) -> Choice:
    """How the steps would run. Under `auto`, a sweep that has begun goes on as it began."""
    choice, stored = choose_for(plan), plan.options.out and stored_spec(Path(plan.options.out).expanduser())
    if not stored or plan.options.compile != "auto":
        return choice
    replaying = Replaying(**stored.replaying) if stored.replaying else None
    if replaying == choice.replaying:
        return choice
    return Choice(replaying, "" if replaying and replaying.compiled else "the sweep began without that")


@dataclass
class _Timer:
    plan: Plan
    device: torch.device
    replaying: Replaying | None
    #: Why some of the timed calls were not replayed.
    reasons: set[str] = field(default_factory=set)

    def seconds_per_run(self, runs: Sequence[Run], final: bool = False) -> float:
        plan, replaying = self.plan, self.replaying and replace(self.replaying, compiled=False)
        methods = [plan.kinds()[run.method].create(run.settings) for run in runs]
        learner = plan.task.learner(Pack(methods, device=self.device, final=final, replaying=replaying))
        if not learner.length:
            learner.advance()  # the first step is slower than the rest
        steps, rows_before, started = 0, learner.meter.total, pauses.clock()
        while steps == 0 or (pauses.clock() - started < MEASURED_SECONDS and not learner.length):
            learner.advance()
            learner.diverged().any().item()  # waits for a GPU
            steps += 1
        passes = max(learner.meter.total - rows_before, 1) / learner.rows_per_pass
        spent = Spending(steps, passes, pauses.clock() - started)
        self.reasons |= learner.why_not_replayed() if replaying else set()
        budget = Budget(learner.length) if learner.length else plan.budget
        return spent.seconds * budget.amount / budget.measure(spent) / len(runs)
