"""`--dry-run`: the configurations of a sweep, and its time and memory from a few measured steps."""

import math
import time
from typing import Any

import psutil
import torch

from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.record.trial import Run
from bisweep.orchestrator.search.pruning import expected_share
from bisweep.orchestrator.search.sampling import first_round
from bisweep.orchestrator.search.selection import confirming_runs
from bisweep.orchestrator.training.jobs import Job
from bisweep.orchestrator.training.machine import local_device, usable_cores, usable_memory
from bisweep.orchestrator.training.packing import Packer, Placement
from bisweep.tasks import Pack

MEASURED_SECONDS = 0.3
#: Ray's own processes and MLflow, as measured on a small sweep.
OVERHEAD_BYTES = 2**30


def estimate(plan: Plan, options: Options) -> dict[str, Any]:
    """For this machine. Start-up, scoring and a task's own controls are left out."""
    plan.task.prepare()
    torch.set_num_threads(options.threads)
    device = local_device(options.device, plan.task)
    if device.type == "cuda":
        slots, memory = torch.cuda.device_count(), torch.cuda.mem_get_info()[0]
    else:
        slots = options.workers or max(1, usable_cores() // options.threads)
        memory = usable_memory() // slots
    packer = Packer(plan.task, plan.kinds(), Placement(device.type, slots, memory))
    process_bytes = psutil.Process().memory_info().rss

    configurations, seconds, pack_bytes = [], 0.0, 0
    timed: dict[object, float] = {}
    for group, space in plan.spaces.items():
        runs = first_round(plan, group, options.sampler)
        configurations += [{"method": run.method, "group": group, "settings": run.settings} for run in runs]
        full = 0.0
        for job in packer.cut(Job(runs)):
            shape = (space.method, *space.defaults.create(job.runs[0].settings).shared_values().items())
            if shape not in timed:
                timed[shape] = _seconds_per_run(plan, list(job.runs), device)
            full += timed[shape] * len(job.runs)
            pack_bytes = max(pack_bytes, packer.memory(job.runs))
        trials = plan.outline.groups[group].trials
        whole_runs = trials * (expected_share(trials) if plan.outline.prune else 1) + confirming_runs(
            plan.outline, group
        )
        seconds += full / len(runs) * whole_runs
        if plan.outline.seeds:
            typical = _seconds_per_run(plan, [runs[len(runs) // 2]], device, final=True)
            seconds += plan.runs_per_winner() * typical
    return {
        "task": plan.task.name,
        "trials": plan.configurations(),
        "configurations": configurations,
        "workers": slots,
        "seconds": seconds / slots,
        "memory_bytes": OVERHEAD_BYTES + process_bytes + slots * (process_bytes + pack_bytes),
    }


def _seconds_per_run(plan: Plan, runs: list[Run], device: torch.device, final: bool = False) -> float:
    kind = plan.kinds()[runs[0].method]
    learner = plan.task.learner(Pack([kind.create(run.settings) for run in runs], device=device, final=final))
    warm_up = 0 if learner.length else 1
    for _ in range(warm_up):
        learner.advance()
    steps, started = 0, time.perf_counter()
    while steps == 0 or (time.perf_counter() - started < MEASURED_SECONDS and not learner.length):
        learner.advance()
        learner.diverged().any().item()  # waits for a GPU
        steps += 1
    per_step = (time.perf_counter() - started) / steps
    if learner.length or plan.budget.unit == "steps":
        length = learner.length or plan.budget.amount
    else:
        length = math.ceil(
            plan.budget.amount * learner.rows_per_pass * (steps + warm_up) / max(learner.meter.total, 1)
        )
    return per_step * length / len(runs)
