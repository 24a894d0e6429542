"""Figures of the search: which settings mattered, each one's effect, and the tuning budget."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy

from bisweep.orchestrator.analysis.budgets import by_trials
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.model.budget import RUNGS
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.report.figures.canvas import COLUMN, PAGE, Canvas, label
from bisweep.orchestrator.report.figures.lines import SPENT_TITLES
from bisweep.orchestrator.report.figures.scales import log_floor, whole_ticks, widen
from bisweep.orchestrator.report.figures.styles import OTHERS, method_style, styles
from bisweep.orchestrator.report.items import Picture
from bisweep.orchestrator.report.stems import file_stem
from bisweep.orchestrator.report.tables.search import (
    IMPORTANCE,
    Importances,
    axis_title,
    drawn,
    tuning_caption,
)
from bisweep.search_spaces.axes import Axis, Range
from bisweep.search_spaces.method_space import short

#: Trials with no final value stand in rows above the panel, off its scale.
_STOPPED = {"pruned": "#666666", "diverged": "#B00020", "failed": "#000000"}
_RING: dict[str, Any] = {"marker": "o", "markersize": 9, "color": "black", "fillstyle": "none"}
_EARLY: dict[str, Any] = {"marker": ".", "color": "#999999"}
_ROW_POINTS = 8
_MOST_TICKS = 8
#: A trial that ends this many times worse than the task's starting point is drawn at that value.
_WORST_SHOWN = 3


def sensitivity(task: TaskComparison) -> Iterator[Picture]:
    for winner in task.winners if task.spec.by else task.featured:
        runs = [run for run in winner.trials if run.status != "unfinished"]
        if runs and winner.searched:
            yield _sensitivity(task, winner, runs)


def _sensitivity(task: TaskComparison, winner: MethodResult, runs: Sequence[Run]) -> Picture:
    key, canvas = task.criterion, Canvas(len(winner.searched), height=1.7, sharey=True)
    caption = (
        f"The sensitivity of {winner.title}. Each mark is a trial; among listed values, a line joins the "
        "best at each. Trials that stopped early have no final value, and stand above the panel."
    )
    finals = np.array([winner.final_value(run, key) for run in runs], dtype=float)
    layers = {f"{winner.title}: a trial's end": (finals, method_style(winner.method))}
    if any(run.status == "pruned" for run in runs):
        # The one point at which the pruned and the finished can be compared like for like.
        early = winner.unit(key) * np.array(
            [run.rungs[0] if run.rungs else None for run in runs], dtype=float
        )
        layers[f"at {RUNGS[0]:.0%} of the budget"] = (early, _EARLY)
        caption += " Grey marks show the trials before any was pruned, all at the same step."
    values = np.concatenate([heights for heights, _ in layers.values()])
    ceiling = _ceiling(task, winner)
    if (values > ceiling).any():
        caption += f" Values above {ceiling:.2g} are drawn as that."
    floor = log_floor(task.display.score(key), np.minimum(values, ceiling))
    for heights, _ in layers.values():
        heights.clip(floor or -np.inf, ceiling, out=heights)

    for axes, (name, axis) in zip(canvas.panels, winner.searched.items(), strict=True):
        axes.set_yscale("log" if floor else "linear")
        places = _lay_out(axes, name, axis, runs)
        for heights, style in reversed(layers.values()):
            axes.plot(places, heights, **style, linestyle="none", alpha=0.5)
            if not isinstance(axis, Range):
                _join_best(axes, places, heights, task.spec.criterion.maximise, style["color"])
        for place, final, run in zip(places, finals, runs, strict=True):
            if run is winner.chosen:
                axes.plot(place, final, **_RING, clip_on=False)
        _draw_stopped(axes, runs, places, counted=not isinstance(axis, Range))
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(label(task.display.title(key)))
    if np.isnan(values).all():
        canvas.panels[0].set_yticks([])
    widen(canvas.panels[0])

    for text, (_, style) in layers.items():
        canvas.explain(text, style | {"linestyle": "none", "alpha": 0.5})
    if winner.chosen and winner.chosen.status == "finished":
        canvas.explain("best so far" if winner.provisional else "winner", _RING | {"linestyle": "none"})
    return canvas.picture(f"sensitivity_{file_stem(task, winner.name)}", caption, task.unfinished)


def importance(task: TaskComparison, importances: Importances) -> Iterator[Picture]:
    if not importances:
        return
    totals: Counter[str] = Counter()
    for shares in importances.values():
        totals.update(shares)
    names = [name for name, _ in totals.most_common()]
    width = min(PAGE, max(COLUMN, 1.2 + 0.24 * len(names)))
    canvas = Canvas(height=0.9 + 0.18 * len(importances), width=width)
    axes = canvas.panels[0]
    grid = 100 * np.array([[shares.get(name, np.nan) for name in names] for shares in importances.values()])
    edges = (np.arange(count + 1) - 0.5 for count in (len(names), len(grid)))
    axes.pcolormesh(*edges, grid, cmap="Blues", vmin=-8, vmax=100, edgecolors="white", linewidth=0.5)
    for row, place in np.argwhere(np.isfinite(grid)):
        colour = "white" if grid[row, place] > 55 else "black"
        text: dict[str, Any] = {"ha": "center", "va": "center_baseline", "fontsize": 7, "in_layout": False}
        axes.text(place, row, f"{grid[row, place]:.0f}", color=colour, **text)
    axes.set_xticks(range(len(names)), map(label, names), rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(grid)), [label(each.title) for each in importances])
    axes.set(frame_on=False, ylim=(len(grid) - 0.5, -0.5), title="importance (%)")
    axes.tick_params(length=0)
    yield canvas.picture("importance", f"{IMPORTANCE} A blank was not searched.", task.unfinished)


def budget(task: TaskComparison) -> Iterator[Picture]:
    style = styles(task.featured)
    reached = {each: np.array(values, dtype=float) for each, values in by_trials(task).items()}
    if not reached:
        return
    canvas = Canvas(height=2.2)
    axes, ceiling = canvas.panels[0], max(_ceiling(task, each) for each in reached)
    floor = log_floor(
        task.display.score(task.criterion), np.concatenate([*reached.values()]).clip(max=ceiling)
    )
    for each, values in reached.items():
        heights = np.where(values > ceiling, np.nan, np.maximum(values, floor or -np.inf))
        axes.step(
            np.arange(len(values)) + 1, heights, where="post", markevery=[-1], **style.get(each.name, OTHERS)
        )
        if each.name in style:
            canvas.explain(each.title, style[each.name])
    canvas.explain_others(sum(each.name not in style for each in reached))
    axes.set(xlabel=SPENT_TITLES["trials"], ylabel=label(f"best {task.display.title(task.criterion)}"))
    axes.set_yscale("log" if floor else "linear")
    if max(map(len, reached.values())) > 50:
        axes.set_xscale("log")
    else:
        whole_ticks(axes.xaxis)
        axes.set_xlim(left=0.5)
    widen(axes)
    yield canvas.picture("tuning_budget", tuning_caption(task), task.unfinished)


def _ceiling(task: TaskComparison, winner: MethodResult) -> float:
    """A trial that ran away, yet stayed finite, would flatten all the others."""
    criterion = task.spec.criterion
    if criterion.maximise or not winner.records(criterion.own):
        return np.inf
    heights = winner.band(criterion.own, "steps")[1]
    return _WORST_SHOWN * max(heights[0], heights[-1]) if heights[0] > 0 else np.inf


def _lay_out(axes: Axes, name: str, axis: Axis, runs: Sequence[Run]) -> list[float]:
    """Each run's x. Listed values are spaced evenly."""
    axes.set_xlabel(label(axis_title(name, axis)))
    found = [drawn(run, name, axis) for run in runs]
    if isinstance(axis, Range):
        axes.set_xscale("log" if axis.log else "linear")
        axes.update_datalim([(axis.low, 1), (axis.high, 1)], updatey=False)
        return found
    values: list[Any] = sorted({*axis.values, *found})
    ticks = range(0, len(values), -(-len(values) // _MOST_TICKS))
    texts = [label(short(values[tick])) for tick in ticks]
    axes.set_xticks(ticks, texts, rotation=45 if sum(map(len, texts)) > 20 else 0)
    axes.set_xlim(-0.5, len(values) - 0.5)
    places = {value: place for place, value in enumerate(values)}
    return [places[value] for value in found]


def _join_best(axes: Axes, places: Sequence[float], heights: np.ndarray, maximise: bool, colour: str) -> None:
    """The line breaks at a value where no trial has a height."""
    best = np.full(int(max(places)) + 1, np.nan)
    (np.fmax if maximise else np.fmin).at(best, np.array(places), heights)
    axes.plot(best, color=colour)


def _draw_stopped(axes: Axes, runs: Sequence[Run], places: Sequence[float], counted: bool) -> None:
    present = [status for status in _STOPPED if any(run.status == status for run in runs)]
    for row, status in enumerate(present):
        text: dict[str, Any] = {"textcoords": "offset points", "fontsize": 7, "color": _STOPPED[status]}
        rise = 4 + _ROW_POINTS * row
        counts = Counter(place for place, run in zip(places, runs, strict=True) if run.status == status)
        for place, number in counts.items() if counted else ():
            axes.annotate(
                str(number), (place, 1), (0, rise), xycoords=("data", "axes fraction"), ha="center", **text
            )
        if not counted:
            above = offset_copy(axes.get_xaxis_transform(), axes.figure, y=rise + 2.5, units="points")  # type: ignore[arg-type]
            marks: dict[str, Any] = {
                "color": _STOPPED[status],
                "markersize": 5,
                "clip_on": False,
                "scaley": False,
            }
            axes.plot([*counts], [1] * len(counts), "|", transform=above, **marks)
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.annotate(status, (0, 1), (-2, rise), xycoords="axes fraction", ha="right", **text)
