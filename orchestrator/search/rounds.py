"""The order of a sweep: search in rounds, prune at rungs, confirm, and only then run winners on test.

Each stage is a generator that yields the job that it waits for. It reads what is done from the ledger, so
starting it again is all that resuming takes.
"""

from collections.abc import Iterator, Sequence

from optuna.storages import BaseStorage

from bisweep.orchestrator.planning.budget import RUNGS
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.trial import FROZEN_PREFIX, Run
from bisweep.orchestrator.search.pruning import HalvingPruner
from bisweep.orchestrator.search.sampling import propose
from bisweep.orchestrator.search.selection import CONFIRMING_SEEDS, candidates_at_once, ranked
from bisweep.orchestrator.search.study import GroupStudy
from bisweep.orchestrator.search.widening import current_axes
from bisweep.orchestrator.training.jobs import Job

Stage = Iterator[Job]


def search(plan: Plan, group: str, ledger: Ledger, journal: BaseStorage, options: Options) -> Stage:
    study = GroupStudy(journal, plan.outline, group)
    runs = [run for run in ledger.runs() if run.role == "search" and run.group == group]

    def train(numbers: Sequence[int]) -> Stage:
        study.level(runs, current_axes(plan.outline.groups[group].axes, runs))
        for number in numbers:
            study.optuna.pruner = options.pruner or HalvingPruner()
            yield from _round(plan, [run for run in runs if run.round == number], study, ledger)

    yield from train(sorted({run.round for run in runs}))
    while proposed := propose(plan, group, runs, study, options.sampler):
        runs += ledger.add(proposed)
        yield from train([proposed[0].round])
    if plan.outline.confirm:
        yield from _confirm(plan, runs, ledger)


def _round(plan: Plan, runs: Sequence[Run], study: GroupStudy, ledger: Ledger) -> Stage:
    """Earlier rounds set a bar at each rung, but are not judged again."""
    cohort = runs
    for rung, share in enumerate(RUNGS if plan.outline.prune else ()):
        yield Job(cohort, share)
        arrived = [run for run in cohort if len(run.rungs) > rung]
        study.report(arrived, rung)
        waiting = [run for run in arrived if run.status == "unfinished" and run.rungs_passed <= rung]
        # Best first, since some of Optuna's pruners compare a trial only with those that asked before it.
        for run in sorted(waiting, key=lambda run: run.rungs[rung], reverse=plan.outline.maximise):
            if len(run.rungs) == rung + 1 and study.should_prune(run):
                run.status = "pruned"
                run.stop_reason = f"behind the others on {plan.task.criterion} at step {run.steps}"
            else:
                run.rungs_passed = rung + 1
        ledger.save(waiting)
        cohort = [run for run in cohort if len(run.rungs) > rung + (run.status == "pruned")]
    yield Job(cohort)
    study.tell(runs)


def _confirm(plan: Plan, trials: Sequence[Run], ledger: Ledger) -> Stage:
    """If all of the best few are lost on other seeds, the next few get their turn."""
    best, count = ranked(trials, plan.outline), candidates_at_once(len(trials))
    for start in range(0, len(best), count):
        candidates = best[start : start + count]
        runs = ledger.add([trial.again("confirm", seed) for seed in CONFIRMING_SEEDS for trial in candidates])
        yield Job(runs)
        if any(all(run.status == "finished" for run in runs if run.repeats(trial)) for trial in candidates):
            return


def finals(plan: Plan, winners: Sequence[Run], ledger: Ledger) -> Stage:
    seeds, controls = range(plan.outline.seeds), plan.outline.controls
    runs = [winner.again("final", seed, winner=True) for winner in winners for seed in seeds]
    if controls and plan.task.has_frozen_control:
        runs += [
            run.again("control", run.seed, group=FROZEN_PREFIX + run.group, frozen_v=True) for run in runs
        ]
    for name, control in plan.task.controls().items() if controls else ():
        runs += [Run("control", name, name, control.values(), seed) for seed in seeds]
    yield Job(ledger.add(runs))
