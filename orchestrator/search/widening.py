"""Moves the ends of a search's ranges when its trials show that the good values lie beyond them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from bisweep.orchestrator.model.criterion import Criterion
from bisweep.orchestrator.model.run import Run
from bisweep.search_spaces.auto import is_step_size, widest
from bisweep.search_spaces.axes import Axis, Range, tidy
from bisweep.search_spaces.method_space import MethodSpace

#: The best trial is at an edge if it lies within this share of the range's first width.
EDGE = 1 / 8
#: The range then grows on that side by this share of its first width, and the new part gets so many probes.
GROWTH, PROBES = 1 / 3, 3
#: If the whole range is wrong, it grows by this share, and the next round fills the new part.
LEAP = 2 / 3
#: No end moves further than this many first widths.
REACH = 2
#: Trials have hardly moved if the best gain is this share of the start, and the worst loss of that gain.
STILL = 0.1


@dataclass(frozen=True)
class Widening:
    axes: Mapping[str, Axis]
    #: Points to try first: the best trial, with one setting moved into the new part of its range.
    probes: Sequence[Mapping[str, Any]] = ()
    #: Where the next round should look, if nothing found so far is of use.
    region: Mapping[str, Axis] = field(default_factory=dict)


def current_axes(axes: Mapping[str, Axis], runs: Sequence[Run]) -> dict[str, Axis]:
    """The axes, with each range as far as it has widened for any of these trials."""
    widened = dict(axes)
    for name, axis in axes.items():
        if isinstance(axis, Range) and (ends := [end for run in runs for end in run.ranges.get(name, ())]):
            widened[name] = replace(axis, low=min(ends), high=max(ends))
    return widened


def widen(
    space: MethodSpace, runs: Sequence[Run], criterion: Criterion, cost: float | None = None
) -> Widening:
    """The axes for the round after these trials, and where it should look first."""
    axes = current_axes(space.axes, runs)
    ranges = {name: axis for name, axis in axes.items() if isinstance(axis, Range) and axis.widen}
    if not (runs and ranges):
        return Widening(axes)

    if side := _side_of_all(runs, criterion.without_retraining()):
        steps = [name for name in ranges if is_step_size(space.axes[name])]
        grown = {name: _grown(space, name, ranges[name], side * LEAP, cost) for name in steps}
        if grown := {name: axis for name, axis in grown.items() if axis != ranges[name]}:
            return Widening(
                axes | grown, region=axes | {name: _new_part(ranges[name], grown[name]) for name in grown}
            )

    best = next(iter(criterion.ranked(runs)), None)
    if best is None:
        return Widening(axes)
    probes = []
    for name, axis in ranges.items():
        value, margin = best.proposal[name], _width(space, name) ** EDGE
        side = 1 if value * margin >= axis.high else -1 if value / margin <= axis.low else 0
        if side and (wider := _grown(space, name, axis, side * GROWTH, cost)) != axis:
            axes[name] = wider
            beyond = Range(value, wider.high if side > 0 else wider.low, log=True)
            # Each whole number needs a pack of its own, so only the new end is tried.
            values = (
                [beyond.high]
                if isinstance(value, int)
                else [beyond.at((step + 0.9) / PROBES) for step in range(PROBES)]
            )
            probes.append([best.proposal | {name: value} for value in values])
    return Widening(axes, [point for points in zip_longest(*probes) for point in points if point])


def _side_of_all(runs: Sequence[Run], criterion: Criterion) -> int:
    """−1 if every step size tried was too large, 1 if all were too small, and else 0."""
    gains = []
    for run in runs:
        value = run.metrics.get(criterion.name)
        if run.status == "diverged":
            gains.append(-math.inf)
        elif run.status != "failed" and value is not None:
            gains.append(math.inf if run.start is None else criterion.sign * (run.start - value))
    if not gains or math.inf in gains:  # a stream has no score before its first step
        return 0
    if max(gains) <= 0 and min(gains) < 0:
        harmed = [gain < -0.01 * abs(run.start or 0) for gain, run in zip(gains, runs, strict=False)]
        return -1 if sum(harmed) > len(harmed) / 2 else 1 if not any(harmed) else 0
    scale = max(abs(run.start or 0) for run in runs)
    return 1 if -min(gains) <= max(gains) * STILL <= scale * STILL**2 else 0


def _width(space: MethodSpace, name: str) -> float:
    first: Any = space.axes[name]
    return float(first.high / first.low)


def _grown(space: MethodSpace, name: str, axis: Range, share: float, cost: float | None) -> Range:
    """The range, grown by this share of its first width: upwards if that is positive, else downwards."""
    first: Any = space.axes[name]
    (least, most), width = widest(space.defaults, name, cost or math.inf), _width(space, name)
    is_whole = isinstance(axis.low, int)
    if share > 0:
        high, most = tidy(axis.high * width**share), min(first.high * width**REACH, most)
        return replace(
            axis, high=max(axis.high, min(math.ceil(high), math.floor(most)) if is_whole else min(high, most))
        )
    low, least = tidy(axis.low / width**-share), max(first.low / width**REACH, least)
    return replace(
        axis, low=min(axis.low, max(math.floor(low), math.ceil(least)) if is_whole else max(low, least))
    )


def _new_part(old: Range, new: Range) -> Range:
    """The part that a range has gained, with a little of the old in case another setting was at fault."""
    if new.high > old.high:
        return replace(new, low=max(old.low, old.high / 30))
    return replace(new, high=min(old.high, old.low * 30))
