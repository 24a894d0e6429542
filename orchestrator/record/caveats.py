"""Warnings that a comparison is less fair, or a search less complete, than its table suggests."""

import math
from collections.abc import Iterator, Mapping, Sequence

from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.trial import Run
from bisweep.orchestrator.search.selection import ranked
from bisweep.search_spaces import Axis, Multiple, Range
from bisweep.search_spaces.auto import is_step_size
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


def unequal_trials(outline: Outline) -> list[str]:
    counts = {name: group.trials for name, group in outline.groups.items()}
    if len(set(counts.values())) == 1:
        return []
    listed = ", ".join(f"{name} {count}" for name, count in counts.items())
    return [
        f"the tuning budgets differ, in trials: {listed}. --trials {min(counts.values())} gives each the same"
    ]


def caveats(outline: Outline, trials: Sequence[Run], axes: Mapping[str, Mapping[str, Axis]]) -> list[str]:
    winners = [run for run in trials if run.winner]
    found = unequal_trials(outline) + _unequal_cost(outline, winners)
    for winner in winners:
        if outline.confirm:
            found += _still_at_an_edge(
                winner,
                ranked((run for run in trials if run.group == winner.group), outline),
                axes[winner.group],
            )
        else:
            found += [
                f"{winner.group}'s winner is on the {side} edge of its grid, "
                f"at {name} = {show(winner.settings[name])}"
                for name, side in _edges(winner, axes[winner.group])
            ]
    hopeful = {run.group for run in trials if run.status in ("finished", "unfinished")}
    lost = dict.fromkeys(run.group for run in trials if run.status == "pruned" and run.group not in hopeful)
    return found + [
        f"none of {group}'s trials that survived pruning finished; try --no-prune" for group in lost
    ]


def _unequal_cost(outline: Outline, winners: Sequence[Run]) -> list[str]:
    costs = {run.group: cost for run in winners if (cost := run.metrics.get("oracle_cost"))}
    if not outline.budget or not costs or max(costs.values()) <= COST_TOLERANCE * min(costs.values()):
        return []
    listed = ", ".join(f"{name} {cost:.0f}" for name, cost in costs.items())
    remedy = (
        "--cost gives each the same"
        if outline.budget.unit == "steps"
        else "Raise --cost: it allows very few steps"
    )
    return [f"the winners' budgets differ, in oracle cost (passes): {listed}. {remedy}"]


def _still_at_an_edge(winner: Run, best: Sequence[Run], axes: Mapping[str, Axis]) -> list[str]:
    """One trial at an edge may only mean that the setting hardly matters, so the best three must agree."""
    steps = {name: axis for name, axis in axes.items() if is_step_size(axis)}
    shared = set.intersection(*(set(_edges(run, steps)) for run in (winner, *best[:3])))
    return [
        f"{winner.group}'s best trials lie at the {side} end of the range of {name}; "
        "more --trials would widen it"
        for name, side in sorted(shared)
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
