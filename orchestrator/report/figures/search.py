"""Figures of the search: sensitivity to each setting, and to the tuning budget. No test score is read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bisweep.orchestrator.record.trial import Run
from bisweep.orchestrator.report.data import Entry, Findings, scale, title
from bisweep.orchestrator.report.exhibits import Picture
from bisweep.orchestrator.report.figures.canvas import Canvas, label, spans_widely, widen
from bisweep.orchestrator.report.figures.curves import FLOOR, compared
from bisweep.orchestrator.report.figures.looks import looks, method_look
from bisweep.orchestrator.report.tables.search import (
    axis_title,
    budget_caption,
    by_budget,
    drawn,
    short,
    varied_axes,
)
from bisweep.orchestrator.search.pruning import RUNGS
from bisweep.search_spaces import Axis, Range

#: Trials with no final value stand in rows above the panel, off its scale.
_STOPPED = {"pruned": "#666666", "diverged": "#B00020", "failed": "#000000"}
_RING: dict[str, Any] = {
    "marker": "o",
    "markersize": 9,
    "color": "black",
    "fillstyle": "none",
    "linestyle": "none",
}
_EARLY: dict[str, Any] = {"marker": ".", "color": "#999999"}
_ROW_POINTS = 8
_MOST_TICKS = 8


def sensitivity(findings: Findings) -> Iterator[Picture]:
    for entry in findings.winners:
        runs = [run for run in findings.trials(entry.name) if run.status != "unfinished"]
        if runs and varied_axes(findings, entry.name):
            yield _sensitivity(findings, entry, runs)


def _sensitivity(findings: Findings, entry: Entry, runs: Sequence[Run]) -> Picture:
    axes_by_name, factor = varied_axes(findings, entry.name), scale(findings.criterion)
    canvas = Canvas(len(axes_by_name), sharey=True)
    caption = (
        f"{entry.name}'s sensitivity. Each mark is a trial, and a line joins the best at each value. "
        "Trials that stopped early have no final value, and are counted above the panel."
    )
    finals = np.array([findings.final_value(run) for run in runs], dtype=float)
    layers = {f"{entry.name}: at the end": (finals, method_look(entry.method))}
    if any(run.status == "pruned" for run in runs):
        # The one point at which the pruned and the finished can be compared like for like.
        early = factor * np.array([run.rungs[0] if run.rungs else None for run in runs], dtype=float)
        layers[f"at {RUNGS[0]:.0%} of the budget"] = (early, _EARLY)
        caption += " Grey marks show the trials before any was pruned, all at the same step."
    values = np.concatenate([heights for heights, _ in layers.values()])
    logarithmic = factor == 1 and spans_widely(values)
    floor = FLOOR if logarithmic else -np.inf

    for axes, (name, axis) in zip(canvas.panels, axes_by_name.items(), strict=True):
        axes.set_yscale("log" if logarithmic else "linear")
        places = _lay_out(axes, name, axis, runs)
        for heights, look in layers.values():
            axes.plot(places, np.maximum(heights, floor), **look, linestyle="none", alpha=0.5)
            if not isinstance(axis, Range):
                _join_best(axes, places, np.maximum(heights, floor), findings.plan["maximise"], look["color"])
        for place, final, run in zip(places, finals, runs, strict=True):
            if run is entry.chosen:
                axes.plot(place, max(final, floor), **_RING, clip_on=False)
        _draw_stopped(axes, runs, places, counted=not isinstance(axis, Range))
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(label(title(findings.criterion)))
    if np.isnan(values).all():
        canvas.panels[0].set_yticks([])
    widen(canvas.panels[0])

    for text, (_, look) in layers.items():
        canvas.explain(text, look | {"linestyle": "none", "alpha": 0.5})
    if entry.chosen and entry.chosen.status == "finished":
        canvas.explain("best so far" if entry.provisional else "winner", _RING)
    return canvas.picture(f"sensitivity_{findings.stems[entry.name]}", caption, bool(findings.unfinished))


def budget(findings: Findings) -> Iterator[Picture]:
    look = looks(compared(findings))
    reached = [
        (entry, np.array(values, dtype=float)) for entry, values in by_budget(findings) if entry.name in look
    ]
    if not reached:
        return
    canvas = Canvas(height=2.2)
    axes = canvas.panels[0]
    logarithmic = scale(findings.criterion) == 1 and spans_widely(
        np.concatenate([each for _, each in reached])
    )
    for entry, values in reached:
        heights = np.maximum(values, FLOOR) if logarithmic else values
        axes.step(np.arange(len(values)) + 1, heights, where="post", markevery=[-1], **look[entry.name])
        canvas.explain(entry.name, look[entry.name])
    axes.set(xlabel="tuning budget n (trials)", ylabel=label(f"best {title(findings.criterion)}"))
    axes.set_yscale("log" if logarithmic else "linear")
    if max(len(values) for _, values in reached) > 50:
        axes.set_xscale("log")
    else:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.set_xlim(left=0.5)
    widen(axes)
    yield canvas.picture("tuning_budget", budget_caption(findings), bool(findings.unfinished))


def _lay_out(axes: Axes, name: str, axis: Axis, runs: Sequence[Run]) -> list[float]:
    """Each run's x. Listed values are spaced evenly."""
    axes.set_xlabel(label(axis_title(name, axis)))
    if isinstance(axis, Range):
        axes.set_xscale("log" if axis.log else "linear")
        axes.update_datalim([(axis.low, 1), (axis.high, 1)], updatey=False)
        return [drawn(run, name, axis) for run in runs]
    values: list[Any] = sorted(axis.values)
    ticks = range(0, len(values), -(-len(values) // _MOST_TICKS))
    texts = [label(short(values[tick])) for tick in ticks]
    axes.set_xticks(ticks, texts, rotation=45 if sum(map(len, texts)) > 16 else 0)
    axes.set_xlim(-0.5, len(values) - 0.5)
    places = {value: place for place, value in enumerate(values)}
    return [places[drawn(run, name, axis)] for run in runs]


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
        for place, number in counts.items():
            mark = str(number) if counted else "|"
            axes.annotate(
                mark, (place, 1), (0, rise), xycoords=("data", "axes fraction"), ha="center", **text
            )
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.annotate(status, (0, 1), (-2, rise), xycoords="axes fraction", ha="right", **text)
