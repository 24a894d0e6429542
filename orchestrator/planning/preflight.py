"""The checks of the machine and of the task that come before any work."""

import sys
from pathlib import Path

import torch

from bisweep.errors import UsageError
from bisweep.methods.core.support import check_optimizers
from bisweep.orchestrator.execution.cluster import check_callbacks, check_reachable
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.tracking.store import check_answers, check_sqlite, chosen_uri
from bisweep.orchestrator.training.checkpoints import open_storage
from bisweep.orchestrator.training.machine import usable_cores
from bisweep.tasks import DataError


def check_machine(options: Options) -> None:
    check_reachable(options.address)
    check_callbacks(options.callbacks)
    if not options.address:
        # A worker tries the GPU later: doing so here would hold some of its memory for the whole sweep.
        if options.device == "cuda" and not torch.cuda.is_available():
            raise UsageError("--device cuda: torch finds no CUDA device on this machine")
        if options.gpus:
            raise UsageError("--gpus is for a cluster; on one machine, choose GPUs with CUDA_VISIBLE_DEVICES")
        if options.threads > (cores := usable_cores()):
            raise UsageError(f"--threads is {options.threads}, but this machine has {cores} cores for it")
    if options.storage:
        try:
            filesystem, root = open_storage(options.storage)
            filesystem.create_dir(root)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot use --storage {options.storage}: {error}") from None
    if uri := chosen_uri(options.tracking_uri):
        check_answers(uri)
    else:
        check_sqlite()


def fetch_ahead(plan: Plan, quiet: bool = False) -> list[Path]:
    """Test is not needed until the search is over, so a failure here only warns."""
    try:
        return list(plan.task.fetch())
    except DataError as error:
        if not quiet:
            print(f"warning: the search can run, but test cannot be scored yet: {error}", file=sys.stderr)
        return []


def tried_out(plan: Plan, leave_out: bool) -> tuple[Plan, list[str]]:
    """The plan without the methods that the task refuses, and the task's warnings."""
    for space in plan.spaces.values():
        check_optimizers(space.defaults, space.axes)
    found = plan.task.preflight(plan.examples())
    remaining = plan.without(found.refused)
    if found.refused and not (leave_out and remaining.spaces):
        reasons = {
            reason: [name for name in found.refused if found.refused[name] == reason]
            for reason in found.refused.values()
        }
        raise UsageError(
            "\n".join(
                f"{', '.join(names)} cannot run on {plan.task.name}: {reason}"
                for reason, names in reasons.items()
            )
        )
    return remaining, list(found.warnings)
