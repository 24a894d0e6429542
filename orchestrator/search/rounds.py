"""The order of a sweep: search in rounds, prune at rungs, select, and only then run winners on test.

Each stage is a generator that yields the work that it waits for. It reads what is done from the ledger,
so starting it again is all that resuming takes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.trial import FROZEN_PREFIX, Run
from bisweep.orchestrator.search.pruning import RUNGS, losers
from bisweep.orchestrator.search.sampling import propose


@dataclass(frozen=True)
class Request:
    """Bring `due` up to the share `until` of the budget."""

    #: This stage's runs, done or not. Packs are cut from these, so a resumed sweep has the same ones.
    cohort: Sequence[Run]
    due: Sequence[Run]
    until: float = 1.0


Stage = Iterator[Request]


def search(plan: Plan, group: str, ledger: Ledger) -> Stage:
    runs = [run for run in ledger.runs() if run.role == "search" and run.group == group]
    for number in sorted({run.round for run in runs}):
        yield from _round(plan, [run for run in runs if run.round <= number], number, ledger)
    while proposed := propose(plan, group, runs):
        runs += ledger.add(proposed)
        yield from _round(plan, runs, proposed[0].round, ledger)


def _round(plan: Plan, runs: Sequence[Run], number: int, ledger: Ledger) -> Stage:
    """Earlier rounds set a bar at each rung, but are not judged again."""
    cohort = [run for run in runs if run.round == number]
    for rung, share in enumerate(RUNGS if plan.prune else ()):
        yield Request(cohort, [run for run in _unfinished(cohort) if len(run.rungs) <= rung], share)
        peers = [run for run in runs if len(run.rungs) > rung]
        behind = losers(peers, rung, plan.task.maximise) if _unfinished(cohort) else []
        pruned = [run for run in _unfinished(behind) if run.round == number and len(run.rungs) == rung + 1]
        for run in pruned:
            run.status = "pruned"
            run.stop_reason = f"behind the others on {plan.task.criterion} at step {run.steps}"
        ledger.save(pruned)
        cohort = [run for run in cohort if len(run.rungs) > rung + (run.status == "pruned")]
    yield Request(cohort, _unfinished(cohort))


def finals(plan: Plan, winners: Sequence[Run], ledger: Ledger) -> Stage:
    runs = ledger.add(final_runs(plan, winners))
    yield Request(runs, _unfinished(runs))


def final_runs(plan: Plan, winners: Sequence[Run]) -> list[Run]:
    seeds = range(plan.seeds)
    runs = [
        Run("final", won.group, won.method, won.settings, seed, winner=True)
        for won in winners
        for seed in seeds
    ]
    if plan.controls and plan.task.has_frozen_control:
        runs += [
            Run("control", FROZEN_PREFIX + run.group, run.method, run.settings, run.seed, True)
            for run in runs
        ]
    if plan.controls:
        controls = plan.task.controls().items()
        runs += [
            Run("control", name, name, control.values(), seed) for name, control in controls for seed in seeds
        ]
    return runs


def _unfinished(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.status == "unfinished"]
