"""The stages of a sweep: a search in rounds with its pruning, and the confirmation of its best trials.

A stage is a generator that yields the job that it waits for. It reads what is done from the ledger, so
starting it again is all that resuming takes.
"""

from collections.abc import Iterator, Sequence

from bisweep.orchestrator.model.budget import RUNGS
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.search.pruning import HalvingPruner
from bisweep.orchestrator.search.selection import CONFIRMING_SEEDS, candidates_at_once
from bisweep.orchestrator.search.strategies import strategy_for
from bisweep.orchestrator.search.study import RunStudy
from bisweep.orchestrator.search.widening import current_axes
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.training.jobs import Job

Stage = Iterator[Job]


def search(plan: Plan, ledger: Ledger, group: str, number: int = 0) -> Stage:
    """Run one search of a group to its end."""
    strategy, trials = strategy_for(plan, group, number), ledger.trials(group, number)
    for round_number in sorted({run.round for run in trials}):
        yield from _train_round(plan, ledger, trials, round_number)
    while proposed := strategy.propose(trials):
        ledger.save([run for run in trials if run.optuna_attrs])
        trials += ledger.add(proposed)
        yield from _train_round(plan, ledger, trials, proposed[0].round)


def confirm(plan: Plan, ledger: Ledger, group: str) -> Stage:
    """Run a single search's best few trials on further seeds, and the next few if all are lost."""
    trials = ledger.trials(group, 0)
    best, count = plan.spec.criterion.ranked(trials), candidates_at_once(len(trials))
    for start in range(0, len(best), count):
        candidates = best[start : start + count]
        runs = ledger.add([trial.again("confirm", seed) for seed in CONFIRMING_SEEDS for trial in candidates])
        yield Job(runs)
        if any(all(run.status == "finished" for run in runs if run.repeats(trial)) for trial in candidates):
            return


def train(ledger: Ledger, runs: Sequence[Run]) -> Stage:
    """Train these runs to the end of their budget."""
    yield Job(ledger.add(runs))


def _train_round(plan: Plan, ledger: Ledger, trials: Sequence[Run], number: int) -> Stage:
    """Train one round of trials, pruning at each rung against all rounds so far."""
    cohort = [run for run in trials if run.round == number]
    shares = RUNGS if plan.spec.prune else ()
    for rung, share in enumerate(shares):
        yield Job(cohort, share)
        arrived = (run for run in cohort if len(run.rungs) > rung and run.status == "unfinished")
        if waiting := [run for run in arrived if run.rungs_passed <= rung]:
            _prune(plan, trials, waiting, rung)
            ledger.save([*waiting, *(run for run in trials[-1:] if run.optuna_attrs)])
        cohort = [run for run in cohort if len(run.rungs) > rung + (run.status == "pruned")]
    yield Job(cohort)


def _prune(plan: Plan, trials: Sequence[Run], waiting: Sequence[Run], rung: int) -> None:
    criterion, group = plan.spec.criterion, trials[0].group
    axes = current_axes(plan.spec.groups[group].axes, trials)
    study = RunStudy(group, criterion, axes, trials, open_rounds=[waiting[0].round])
    study.optuna.pruner = plan.options.pruner or HalvingPruner()
    # Best first, since some of Optuna's pruners compare a trial only with those that asked before it.
    for run in sorted(waiting, key=lambda run: criterion.sign * run.rungs[rung]):
        if len(run.rungs) == rung + 1 and study.should_prune(run):
            run.status, run.stop_reason = (
                "pruned",
                f"behind the others on {criterion.name} at step {run.steps}",
            )
        else:
            run.rungs_passed = rung + 1
    if plan.options.pruner:
        study.save_attrs(trials)
