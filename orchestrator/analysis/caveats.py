"""Warnings that a comparison is less fair, or a search less complete, than its table suggests."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.model.spec import SweepSpec
from bisweep.orchestrator.search.widening import current_axes
from bisweep.search_spaces.auto import is_step_size
from bisweep.search_spaces.axes import Axis, Multiple, Range
from bisweep.search_spaces.method_space import show

COST_TOLERANCE = 1.25
#: A draw this close to an end of its range, as a share of the range, is on the edge.
EDGE_SHARE = 0.05
#: These have natural ends, past which there is nothing to search.
_ENDS = {
    "momentum": (0, 0.9),
    "inner_momentum": (0, 0.9),
    "inner_steps": (1, math.inf),
    "solver_steps": (1, math.inf),
}


def caveats(spec: SweepSpec, trials: Sequence[Run]) -> list[str]:
    winners = [run for run in trials if run.winner]
    found = unequal_trials({name: group.trials for name, group in spec.groups.items()})
    found += unequal_cost(spec.budget, {run.group: run.metrics.get("oracle_cost") for run in winners})
    for winner in winners:
        own = [run for run in trials if run.group == winner.group]
        if spec.auto:
            found += _still_at_an_edge(spec, winner.group, own)
        else:
            found += [
                f"{winner.group}'s winner is on the {side} edge of its grid, "
                f"at {name} = {show(winner.settings[name])}"
                for name, side in _edges(winner, current_axes(spec.groups[winner.group].axes, own))
            ]
    hopeful = {run.group for run in trials if run.status in ("finished", "unfinished")}
    lost = dict.fromkeys(run.group for run in trials if run.status == "pruned" and run.group not in hopeful)
    return found + [
        f"none of {group}'s trials that survived pruning finished; try --no-prune" for group in lost
    ]


def unequal_trials(counts: Mapping[str, int]) -> list[str]:
    """A warning if the methods have different numbers of trials."""
    if len(set(counts.values())) < 2:
        return []
    listed = ", ".join(f"{name} {count}" for name, count in counts.items())
    return [
        f"the tuning budgets differ, in trials: {listed}. --trials {min(counts.values())} gives each the same"
    ]


def unequal_cost(budget: Budget | None, costs: Mapping[str, float | None]) -> list[str]:
    """A warning if the winners have spent very different numbers of passes, unless the budget is time."""
    known = {name: cost for name, cost in costs.items() if cost}
    if (
        not budget
        or budget.is_timed
        or not known
        or max(known.values()) <= COST_TOLERANCE * min(known.values())
    ):
        return []
    listed = ", ".join(f"{name} {cost:.0f}" for name, cost in known.items())
    remedy = "Raise --cost: it allows very few steps" if budget.passes else "--cost gives each the same"
    return [f"the winners' budgets differ, in oracle cost (passes): {listed}. {remedy}"]


def _still_at_an_edge(spec: SweepSpec, group: str, trials: Sequence[Run]) -> list[str]:
    """A warning for each step size at whose end most searches have their best three trials.

    One trial at an edge may only mean that the setting hardly matters.
    """
    searches: Counter[tuple[str, str]] = Counter()
    for number in range(count := spec.groups[group].searches):
        own = [run for run in trials if run.search == number]
        steps = {
            name: axis
            for name, axis in current_axes(spec.groups[group].axes, own).items()
            if is_step_size(axis)
        }
        if best := [*spec.criterion.ranked(own)[:3], *(run for run in own if run.winner)]:
            searches.update(set.intersection(*(set(_edges(run, steps)) for run in best)))
    return [
        f"{group}'s best trials lie at the {side} end of the range of {name}; more --trials would widen it"
        for (name, side), agreeing in sorted(searches.items())
        if 2 * agreeing > count
    ]


def _edges(run: Run, axes: Mapping[str, Axis]) -> Iterator[tuple[str, str]]:
    for name, axis in axes.items():
        value = run.settings.get(name, "")
        if isinstance(value, str | bool):
            continue
        if isinstance(axis, Range):
            lowest, highest = axis.place(value) <= EDGE_SHARE, axis.place(value) >= 1 - EDGE_SHARE
        elif len(axis.values) > 1:
            drawn = run.proposal.get(name) if isinstance(axis, Multiple) else value
            lowest, highest = drawn == min(axis.values), drawn == max(axis.values)
        else:
            continue
        low_end, high_end = _ENDS.get(name, (0, math.inf))
        if (lowest and value > low_end) or (highest and value < high_end):
            yield name, "lower" if lowest else "upper"
