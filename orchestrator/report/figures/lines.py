"""Curves on one panel: a mean over seeds for each method, within a band of one standard error."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.report.figures.canvas import Canvas, label
from bisweep.orchestrator.report.figures.scales import log_floor, whole_ticks
from bisweep.orchestrator.report.figures.styles import OTHERS, styles

SPENT_TITLES = {
    "trials": "tuning budget (trials)",
    "oracle_cost": "oracle cost (passes)",
    "seconds": "seconds",
}
BANDS = "Lines are means over seeds, and bands one standard error."
_LONGEST_SPAN = 8
_MARKERS = 4

Line = tuple[MethodResult, Mapping[str, Any]]


def drawable(winners: Sequence[MethodResult], key: str, against: str) -> list[Line]:
    """A search's trials share a pack, and so have no seconds."""
    style = styles(winners)
    return [(each, style[each.name]) for each in winners if each.records(key) and each.records(against)]


def draw(
    task: TaskComparison,
    axes: Axes,
    lines: Sequence[Line],
    key: str,
    against: str,
    *,
    log_x: bool = False,
    floor: float | Literal["fitted"] | None = "fitted",
) -> None:
    """`floor` is that of a logarithmic y axis, or None for a linear one."""
    bands = [(each.band(key, against), style) for each, style in lines]
    if floor == "fitted":
        floor = log_floor(task.display.score(key), (y for (_, mean, _), _ in bands for y in mean))
    ends = [x[-1] for (x, _, _), _ in bands if len(x) > 1 and x[-1] > 0]
    # On a linear axis, a cheap method would be a sliver beside a dear one.
    log_x = bool(ends) and (log_x or max(ends) > _LONGEST_SPAN * min(ends))
    axes.set(xscale="log" if log_x else "linear", yscale="log" if floor else "linear")
    for index, ((x, mean, error), style) in enumerate(bands):
        low, high = mean - error, mean + error
        if floor:
            mean, high = np.maximum(mean, floor), np.maximum(high, floor)
            low = np.maximum(low, np.maximum(mean / 3, floor))
        shown = x > 0 if log_x else x >= 0
        if len(x) == 1 and against == "steps":  # it took the whole stream at once
            axes.axhline(mean[0], **style)
        elif style is OTHERS:
            axes.plot(x[shown], mean[shown], **style)
        else:
            every = _marked(np.log(x[shown]) if log_x else x[shown], (index + 0.5) / len(bands))
            axes.plot(x[shown], mean[shown], **style, markevery=every)
            axes.fill_between(
                x[shown], low[shown], high[shown], color=style["color"], alpha=0.15, linewidth=0
            )
    if against == "steps" and not log_x:
        whole_ticks(axes.xaxis)
    axes.set(
        xlabel=label(SPENT_TITLES.get(against, task.display.steps)), ylabel=label(task.display.title(key))
    )


def draw_field(
    task: TaskComparison, canvas: Canvas, axes: Axes, key: str, against: str, log_x: bool = False
) -> bool:
    """Every winner: the featured ones by name, and the rest in grey. False if there is nothing to draw."""
    named = task.featured
    lines = drawable(named, key, against)
    rest = [
        each for each in task.winners if each not in named and each.records(key) and each.records(against)
    ]
    if lines:
        draw(task, axes, [*lines, *((each, OTHERS) for each in rest)], key, against, log_x=log_x)
        explain(canvas, named, lines)
        canvas.explain_others(len(rest))
    return bool(lines)


def explain(canvas: Canvas, winners: Sequence[MethodResult], lines: Sequence[Line]) -> None:
    """The legend also says what is missing: a figure may be shown without its table."""
    for each, style in lines:
        lost = len(each.finished) < len(each.runs)
        canvas.explain(each.label + f" ({len(each.finished)} of {len(each.runs)} seeds)" * lost, style)
    for each in winners:
        if each.chosen is None:
            canvas.explain(f"{each.title}: no result", {"linestyle": "none"})


def _marked(x: np.ndarray, stagger: float) -> list[int] | None:
    """A few points, evenly spaced. Staggered, so that lines which coincide can both be seen."""
    if len(x) <= 2 * _MARKERS:
        return None
    places = x[0] + (x[-1] - x[0]) * (np.arange(_MARKERS) + stagger) / _MARKERS
    return [int(np.abs(x - place).argmin()) for place in places]
