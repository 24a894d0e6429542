"""Optuna proposes a method's next round of configurations.

The study is rebuilt from the ledger for each round, and its sampler is seeded by the round. So a resumed
search proposes what an undisturbed one would, though Optuna stores no sampler's random state.
"""

import math
import random
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.record.trial import Run
from bisweep.search_spaces import MethodSpace, Range

#: TPE draws its first ten trials at random, and learns between rounds.
TPE_ROUND = 10
#: TPE may keep proposing its favourite from a small space; after this many repeats, draw at random.
REPEATS_ALLOWED = 20


def propose(plan: Plan, group: str, earlier: Sequence[Run]) -> list[Run]:
    """The next round, of configurations not among `earlier`; empty when the search is over."""
    space = plan.groups[group]
    wanted = plan.trials_of(group) - len(earlier)
    if wanted <= 0:
        return []
    number = max((run.round + 1 for run in earlier), default=0)
    distributions = _distributions(space)
    study = optuna.create_study(
        direction="maximize" if plan.task.maximise else "minimize",
        sampler=optuna.samplers.RandomSampler(seed=number),
    )
    if plan.search == "tpe":
        wanted = min(wanted, TPE_ROUND)
        study.sampler = optuna.samplers.TPESampler(
            seed=number, n_startup_trials=TPE_ROUND, constant_liar=True
        )
        study.add_trials([_as_trial(plan, run, distributions) for run in earlier])
    points = list(space.grid()) if plan.search == "grid" else []
    if plan.trials:
        random.Random(0).shuffle(points)

    seen = {run.key for run in earlier}
    runs: list[Run] = []
    for draw in range(len(points) or 1000 + 100 * plan.trials_of(group)):
        if points:  # one at a time, since each `ask` scans all that are waiting
            study.enqueue_trial(dict(points[draw]))
        if draw - len(runs) == REPEATS_ALLOWED and isinstance(study.sampler, optuna.samplers.TPESampler):
            study.sampler = optuna.samplers.RandomSampler(seed=number)
        proposal = study.ask(distributions).params
        run = Run("search", group, space.method, space.settings(proposal), round=number, proposal=proposal)
        if run.key not in seen:
            seen.add(run.key)
            runs.append(run)
        if len(runs) == wanted:
            break
    return runs


def _distributions(space: MethodSpace) -> dict[str, BaseDistribution]:
    distributions: dict[str, BaseDistribution] = {}
    for name, axis in space.axes.items():
        if not isinstance(axis, Range):
            distributions[name] = CategoricalDistribution(axis.values)
        elif space.defaults.spec(name).kind is int:
            distributions[name] = IntDistribution(int(axis.low), int(axis.high), log=axis.log)
        else:
            distributions[name] = FloatDistribution(axis.low, axis.high, log=axis.log)
    return distributions


def _as_trial(plan: Plan, run: Run, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    point = {"params": run.proposal, "distributions": distributions}
    if run.status == "pruned":
        return create_trial(state=TrialState.PRUNED, intermediate_values=dict(enumerate(run.rungs)), **point)  # type: ignore[arg-type]
    # TPE learns nothing from a failed trial, so one that diverged or crashed gets the worst value instead.
    worst = -math.inf if plan.task.maximise else math.inf
    value = run.metrics[plan.task.criterion] if run.status == "finished" else worst
    return create_trial(value=value, **point)  # type: ignore[arg-type]
