"""Moves the ends of a search's ranges when its trials show that the good values lie beyond them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.trial import Run
from bisweep.orchestrator.search.selection import ranked
from bisweep.search_spaces import Axis, MethodSpace, Range
from bisweep.search_spaces.auto import is_step_size, limits
from bisweep.search_spaces.axes import tidy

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
    """As they stood for the last round."""
    ends = runs[-1].ranges if runs else {}
    return {
        name: replace(axis, low=ends[name][0], high=ends[name][1])
        if isinstance(axis, Range) and name in ends
        else axis
        for name, axis in axes.items()
    }


def widen(space: MethodSpace, runs: Sequence[Run], outline: Outline) -> Widening:
    axes = current_axes(space.axes, runs)
    ranges = {name: axis for name, axis in axes.items() if isinstance(axis, Range) and axis.widen}
    if not (runs and ranges):
        return Widening(axes)

    if side := _side_of_all(runs, outline):
        steps = [name for name in ranges if is_step_size(space.axes[name])]
        grown = {name: _grown(space, name, ranges[name], side, LEAP) for name in steps}
        if grown := {name: axis for name, axis in grown.items() if axis != ranges[name]}:
            return Widening(
                axes | grown, region=axes | {name: _new_part(ranges[name], grown[name]) for name in grown}
            )

    best = next(iter(ranked(runs, outline)), None)
    if best is None:
        return Widening(axes)
    probes = []
    for name, axis in ranges.items():
        value, margin = best.proposal[name], _width(space, name) ** EDGE
        side = 1 if value * margin >= axis.high else -1 if value / margin <= axis.low else 0
        if side and (wider := _grown(space, name, axis, side, GROWTH)) != axis:
            axes[name] = wider
            beyond = Range(value, wider.high if side > 0 else wider.low, log=True)
            probes.append(
                [best.proposal | {name: beyond.at((index + 0.9) / PROBES)} for index in range(PROBES)]
            )
    return Widening(axes, [point for points in zip(*probes, strict=True) for point in points])


def _side_of_all(runs: Sequence[Run], outline: Outline) -> int:
    """−1 if every step size tried was too large, 1 if all were too small, and else 0."""
    sign = -1 if outline.maximise else 1
    gains = []
    for run in runs:
        value = run.metrics.get(outline.criterion)
        if run.status == "diverged":
            gains.append(-math.inf)
        elif run.status != "failed" and value is not None:
            gains.append(math.inf if run.start is None else sign * (run.start - value))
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


def _grown(space: MethodSpace, name: str, axis: Range, side: int, share: float) -> Range:
    first: Any = space.axes[name]
    (least, most), width = limits(space.defaults.spec(name)), _width(space, name)
    if side > 0:
        return replace(
            axis, high=max(axis.high, min(tidy(axis.high * width**share), first.high * width**REACH, most))
        )
    return replace(
        axis, low=min(axis.low, max(tidy(axis.low / width**share), first.low / width**REACH, least))
    )


def _new_part(old: Range, new: Range) -> Range:
    """With a little of the old one, in case this setting was not the one at fault."""
    if new.high > old.high:
        return replace(new, low=max(old.low, old.high / 30))
    return replace(new, high=min(old.high, old.low * 30))
