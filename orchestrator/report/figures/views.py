"""Draws the views that a task declares. Each appears when the runs have recorded what it needs."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle, product
from typing import Any

import numpy as np

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult, column
from bisweep.orchestrator.report.figures.canvas import Canvas, heading, label
from bisweep.orchestrator.report.figures.lines import BANDS, SPENT_TITLES, draw_field, drawable
from bisweep.orchestrator.report.figures.scales import crop_spikes
from bisweep.orchestrator.report.figures.styles import DASHES, styles
from bisweep.orchestrator.report.items import Picture
from bisweep.orchestrator.report.stems import file_stem
from bisweep.tasks.display import Curves, Heatmap, ImageSheet, Lines, Paths, Shares, View

_SHEET_COLUMNS = 8
_POINT: dict[str, Any] = {"linestyle": "none", "color": "black"}
_LANDMARKS: list[dict[str, Any]] = [
    _POINT | {"marker": ".", "color": "#666666"},
    _POINT | {"marker": "x", "markersize": 5},
    _POINT | {"marker": "*", "markersize": 8, "fillstyle": "none", "markeredgewidth": 0.6},
    _POINT | {"marker": "^", "fillstyle": "none"},
]


def pictures(task: TaskComparison, view: View) -> Iterator[Picture]:
    if type(view) in _DRAWERS:
        yield from _DRAWERS[type(view)](task, view)


def _curves(task: TaskComparison, view: Curves) -> Iterator[Picture]:
    panels = [pair for pair in product(view.scores, view.against) if drawable(task.featured, *pair)]
    if not panels:
        return
    canvas, cropped = Canvas(len(panels), height=2.2 if len(panels) < 3 else 1.7), False
    for axes, (key, against) in zip(canvas.panels, panels, strict=True):
        draw_field(task, canvas, axes, key, against, view.log_x)
        cropped |= crop_spikes(axes, task.higher_is_better(key))
    yield canvas.picture(
        view.name, f"{view.caption} {BANDS}{' Spikes run off the panel.' * cropped}", task.unfinished
    )


def _paths(task: TaskComparison, view: Paths) -> Iterator[Picture]:
    (_, main), *others = view.paths.items()
    able = (each for each in task.featured if each.finished and all(map(each.records, main)))
    needed = {*filter(None, [view.region]), *view.landmarks}
    if not (winners := [each for each in able if needed <= each.finished[0].details.keys()]):
        return
    canvas, style = Canvas(len(winners), height=1.7), styles(task.featured)
    start: dict[str, Any] = _POINT | {"marker": "s", "fillstyle": "none", "markersize": 4}
    end: dict[str, Any] = _POINT | {"marker": "o", "markersize": 4}
    landmarks = dict(zip(view.landmarks, cycle(_LANDMARKS)))
    for axes, winner in zip(canvas.panels, winners, strict=True):
        details, curve, colour = winner.finished[0].details, winner.curves[0], style[winner.name]["color"]
        if view.region:
            axes.fill(
                *np.transpose(details[view.region]), facecolor="#EEEEEE", edgecolor="#999999", linewidth=0.6
            )
        x, y = (column(curve, key) for key in main)
        axes.plot(x, y, color=colour)
        for (name, keys), dashes in zip(others, cycle(DASHES[1:])):
            if all(map(winner.records, keys)):
                minor: dict[str, Any] = {"color": "#222222", "linewidth": 0.7, "linestyle": dashes}
                axes.plot(*(column(curve, key) for key in keys), **minor)
                canvas.explain(name, minor)
        axes.plot(x[0], y[0], **start)
        axes.plot(x[-1], y[-1], **end | {"color": colour})
        for name, mark in landmarks.items():
            axes.plot(*np.atleast_2d(details[name]).T, **mark)
        axes.set(xlabel=label(view.axis_labels[0]), ylabel=label(view.axis_labels[1]))
        if view.limits:
            axes.set(aspect="equal", xlim=view.limits[:2], ylim=view.limits[2:])
        heading(axes, winner.label)
    for name, mark in {"start": start, "end": end, **landmarks}.items():
        canvas.explain(name, mark)
    missing = ", ".join(each.title for each in task.featured if not each.finished)
    yield canvas.picture(
        view.name, view.caption + f" No run has finished for {missing}." * bool(missing), task.unfinished
    )


def _image_sheets(task: TaskComparison, view: ImageSheet) -> Iterator[Picture]:
    best = {each.method: each for each in reversed(task.contestants)}.values()
    for winner in (each for each in _with_detail(task, view.detail) if each in best):
        run = winner.finished[0]
        sheet = run.details[view.detail]
        images, labels = (
            np.array(sheet["images"], dtype=float),
            list(zip(sheet["given"], sheet.get("true", sheet["given"]), strict=True)),
        )
        rows, (height, width) = math.ceil(len(images) / _SHEET_COLUMNS), images.shape[1:]
        across, down = width + math.ceil(width / 9), height + math.ceil(width / 2)
        canvas, mosaic = (
            Canvas(height=0.25 + 0.39 * rows * down / across),
            np.full((rows * down, _SHEET_COLUMNS * across), 255.0),
        )
        axes = canvas.panels[0]
        for index, (given, true) in enumerate(labels):
            left, top = index % _SHEET_COLUMNS * across, index // _SHEET_COLUMNS * down
            mosaic[top : top + height, left : left + width] = images[index]
            text, colour = (str(given), "black") if given == true else (f"{given} ({true})", "#B00020")
            place = (left + width / 2 - 0.5, top + 1.07 * height - 0.5)
            axes.text(*place, label(text), color=colour, ha="center", va="top", fontsize=7, in_layout=False)
        axes.imshow(mosaic, "gray", vmin=0, vmax=255, interpolation="none")
        axes.set_title(label(winner.label))
        axes.set_axis_off()
        wrong = sum(given != true for given, true in labels)
        caption = (
            f"{view.caption} Each has its given label. Of these {len(labels)}, from {winner.title} on seed "
            f"{run.seed}, {wrong} are wrong, and have the true label in brackets."
            if "true" in sheet
            else f"{view.caption} Each has its label. They are from {winner.title} on seed {run.seed}."
        )
        yield canvas.picture(f"{view.name}_{file_stem(task, winner.name)}", caption, task.unfinished)


def _heatmaps(task: TaskComparison, view: Heatmap) -> Iterator[Picture]:
    means = {
        each: each.unit(view.score)
        * np.array([run.details[view.detail] for run in each.finished], dtype=float).mean(0)
        for each in _with_detail(task, view.detail)
    }
    if not (matrices := {each: matrix for each, matrix in means.items() if len(matrix) > 1}):
        return
    canvas = Canvas(len(matrices), height=1.7)
    everything = np.concatenate([matrix.ravel() for matrix in matrices.values()])
    limits: dict[str, Any] = {"vmin": np.nanmin(everything), "vmax": np.nanmax(everything)}
    for axes, (winner, matrix) in zip(canvas.panels, matrices.items(), strict=True):
        rows, columns = matrix.shape
        image = axes.imshow(
            matrix, extent=(0.5, columns + 0.5, rows + 0.5, 0.5), interpolation="none", **limits
        )
        axes.set(xlabel=label(view.axis_labels[0]), ylabel=label(view.axis_labels[1]))
        axes.locator_params(integer=True, nbins=5)
        heading(axes, winner.label)
    canvas.figure.colorbar(image, ax=canvas.panels, label=label(task.display.title(view.score)), shrink=0.8)
    yield canvas.picture(view.name, view.caption, task.unfinished)


def _lines(task: TaskComparison, view: Lines) -> Iterator[Picture]:
    if not (winners := _with_detail(task, view.detail)):
        return
    canvas = Canvas(len(winners), height=1.7, sharey=view.joined)
    for axes, winner in zip(canvas.panels, winners, strict=True):
        for run in winner.finished[: None if view.joined else 1]:
            for index, (name, (x, y)) in enumerate(run.details[view.detail].items()):
                style = _nth_style(index)
                style |= {} if view.joined else {"linestyle": "none", "marker": "."}
                axes.plot(x, y, **style, markersize=1.5)
                if name:
                    canvas.explain(name, style | {"markersize": 7})
        axes.set(xlabel=label(view.axis_labels[0]), ylabel=label(view.axis_labels[1]))
        heading(axes, winner.label)
    seeds = "Each seed has its own line." if view.joined else "Each panel shows one seed."
    yield canvas.picture(view.name, f"{view.caption} {seeds}", task.unfinished)


def _shares(task: TaskComparison, view: Shares) -> Iterator[Picture]:
    if not (winners := [each for each in task.featured if each.keys_from(view.prefix)]):
        return
    canvas = Canvas(len(winners), height=1.7, sharey=True)
    for axes, winner in zip(canvas.panels, winners, strict=True):
        for index, key in enumerate(winner.keys_from(view.prefix)):
            (x, mean, error), style = winner.band(key, "oracle_cost"), _nth_style(index)
            axes.plot(x, mean, **style)
            axes.fill_between(x, mean - error, mean + error, color=style["color"], alpha=0.15, linewidth=0)
            canvas.explain(key.removeprefix(view.prefix), style)
        axes.set(xlabel=SPENT_TITLES["oracle_cost"], ylabel=label(view.prefix.rstrip("_")))
        heading(axes, winner.label)
    yield canvas.picture(view.name, f"{view.caption} {BANDS}", task.unfinished)


def _nth_style(index: int) -> dict[str, Any]:
    """matplotlib's ten colours, and then the same again with dashes."""
    return {"color": f"C{index % 10}", "linestyle": DASHES[index // 10 % len(DASHES)]}


def _with_detail(task: TaskComparison, name: str) -> list[MethodResult]:
    return [each for each in task.featured if each.finished and name in each.finished[0].details]


_DRAWERS: dict[type, Callable[[TaskComparison, Any], Iterator[Picture]]] = {
    Curves: _curves,
    Paths: _paths,
    Heatmap: _heatmaps,
    ImageSheet: _image_sheets,
    Lines: _lines,
    Shares: _shares,
}
