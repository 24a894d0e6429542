"""Warnings that a comparison is less fair, or a search less complete, than its table suggests."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from bisweep.orchestrator.record.trial import Run
from bisweep.search_spaces import Multiple, Range, parse_axis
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


def unequal_trials(plan: dict[str, Any]) -> list[str]:
    counts = {name: group["trials"] for name, group in plan["groups"].items()}
    if len(set(counts.values())) == 1:
        return []
    listed = ", ".join(f"{name} {count}" for name, count in counts.items())
    return [
        f"the tuning budgets differ, in trials: {listed}. --trials {min(counts.values())} gives each the same"
    ]


def fairness_warnings(plan: dict[str, Any], trials: Sequence[Run]) -> list[str]:
    winners = [run for run in trials if run.winner]
    edges = [warning for run in winners for warning in _edges(run, plan["groups"][run.group]["axes"])]
    hopeful = {run.group for run in trials if run.status in ("finished", "unfinished")}
    lost = dict.fromkeys(run.group for run in trials if run.status == "pruned" and run.group not in hopeful)
    pruning = [f"none of {group}'s trials that survived pruning finished; try --no-prune" for group in lost]
    return unequal_trials(plan) + _unequal_cost(plan, winners) + edges + pruning


def _unequal_cost(plan: dict[str, Any], winners: Sequence[Run]) -> list[str]:
    costs = {run.group: cost for run in winners if (cost := run.metrics.get("oracle_cost"))}
    if not plan["budget"] or not costs or max(costs.values()) <= COST_TOLERANCE * min(costs.values()):
        return []
    listed = ", ".join(f"{name} {cost:.0f}" for name, cost in costs.items())
    return [f"the winners' budgets differ, in oracle cost (passes): {listed}. --cost gives each the same"]


def _edges(winner: Run, axes: dict[str, Any]) -> Iterator[str]:
    for name, written in axes.items():
        axis, value = parse_axis(written), winner.settings[name]
        if isinstance(value, str | bool):
            continue
        if isinstance(axis, Range):
            scale = math.log if axis.log else float
            place = (scale(value) - scale(axis.low)) / (scale(axis.high) - scale(axis.low))
            lowest, highest = place <= EDGE_SHARE, place >= 1 - EDGE_SHARE
        elif len(axis.values) > 1:
            drawn = winner.proposal.get(name) if isinstance(axis, Multiple) else value
            lowest, highest = drawn == min(axis.values), drawn == max(axis.values)
        else:
            continue
        low_end, high_end = _ENDS.get(name, (0, math.inf))
        if (lowest and value > low_end) or (highest and value < high_end):
            side = "lower" if lowest else "upper"
            yield f"{winner.group}'s winner is on the {side} edge of its grid, at {name} = {show(value)}"
