"""Draws the views that a task declares. Each appears when the runs have recorded what it needs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, product
from typing import Any

import numpy as np

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult, column
from bisweep.orchestrator.report.captions import caption
from bisweep.orchestrator.report.figures.canvas import Canvas, folded, label
from bisweep.orchestrator.report.figures.curves import curve, field, plot_of
from bisweep.orchestrator.report.figures.plots import Plot, Series, XAxis, chart, printed
from bisweep.orchestrator.report.figures.styles import DASHES, styles
from bisweep.orchestrator.report.items import Chart, Picture
from bisweep.orchestrator.report.stems import file_stem
from bisweep.tasks.display import Curves, Heatmap, ImageSheet, Lines, Paths, Shares, View

_SHEET_COLUMNS = 8
_POINT: dict[str, Any] = {"linestyle": "none", "color": "black"}
_START = _POINT | {"marker": "s", "fillstyle": "none", "markersize": 4}
_END = _POINT | {"marker": "o", "markersize": 4}
_REGION: dict[str, Any] = {"color": "#999999", "linewidth": 0.6, "zorder": 1}
_LANDMARKS = [
    _POINT | {"marker": ".", "color": "#666666"},
    _POINT | {"marker": "x", "markersize": 5},
    _POINT | {"marker": "*", "markersize": 8, "fillstyle": "none", "markeredgewidth": 0.6},
    _POINT | {"marker": "^", "fillstyle": "none"},
]


def figures(task: TaskComparison, view: View) -> Iterator[Picture | Chart]:
    if type(view) in _DRAWERS:
        yield from _DRAWERS[type(view)](task, view)


def _curves(task: TaskComparison, view: Curves) -> Iterator[Chart]:
    plots = [field(task, key, log_x=view.log_x) for key in view.scores]
    if panels := [(plot, against) for plot, against in product(plots, view.against) if against in plot.axes]:
        yield chart(caption("view_curves", view), task.unfinished, {view.name: panels})


def _paths(task: TaskComparison, view: Paths) -> Iterator[Picture]:
    style, (x_title, y_title), panels = styles(task.featured), view.axis_labels, []
    (main, main_keys), *others = view.paths.items()
    for winner in task.featured:
        if not (winner.finished and all(map(winner.records, main_keys))):
            continue
        details, points = winner.finished[0].details, winner.curves[0]
        if not {*filter(None, [view.region]), *view.landmarks} <= details.keys():
            continue
        path = np.transpose([column(points, key) for key in main_keys])
        parts = [(main, "", {"color": style[winner.name]["color"]}, path)]
        for (name, keys), dashes in zip(others, cycle(DASHES[1:])):
            if all(map(winner.records, keys)):
                minor = {"color": "#222222", "linewidth": 0.7, "linestyle": dashes}
                parts.append((name, name, minor, np.transpose([column(points, key) for key in keys])))
        parts += [("", "start", _START, path[:1]), ("", "end", _END, path[-1:])]
        for name, mark in zip(view.landmarks, cycle(_LANDMARKS)):
            parts.append((name, name, mark, np.atleast_2d(details[name])))
        if view.region:
            corners = details[view.region]
            parts.append((view.region, "", _REGION, np.array([*corners, corners[0]])))
        series = [Series(name, text, marks, {x_title: xy[:, 0]}, xy[:, 1]) for name, text, marks, xy in parts]
        plot = Plot(y_title, {x_title: XAxis(x_title, False)}, series, heading=winner.label)
        plot.x_limits, plot.limits = view.limits[:2], view.limits[2:]
        panels.append((plot, x_title))
    if panels:
        yield printed(view.name, caption("view_paths", view, task), task.unfinished, panels)


def _image_sheets(task: TaskComparison, view: ImageSheet) -> Iterator[Picture]:
    best = {winner.method: winner for winner in reversed(task.contestants)}.values()
    for winner in (winner for winner in _with_detail(task, view.detail) if winner in best):
        sheet = winner.finished[0].details[view.detail]
        images = np.array(sheet["images"], dtype=float)
        labels = list(zip(sheet["given"], sheet.get("true", sheet["given"]), strict=True))
        rows, (height, width) = math.ceil(len(images) / _SHEET_COLUMNS), images.shape[1:]
        across, down = width + math.ceil(width / 9), height + math.ceil(width / 2)
        canvas = Canvas(height=0.25 + 0.39 * rows * down / across)
        mosaic = np.full((rows * down, _SHEET_COLUMNS * across), 255.0)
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
        wrong = sum(given != true for given, true in labels) if "true" in sheet else None
        about = caption("view_images", view, winner, len(labels), wrong)
        yield canvas.picture(f"{view.name}_{file_stem(task, winner.name)}", about, task.unfinished)


def _heatmaps(task: TaskComparison, view: Heatmap) -> Iterator[Picture]:
    matrices = {}
    for winner in _with_detail(task, view.detail):
        mean = np.array([run.details[view.detail] for run in winner.finished], dtype=float).mean(0)
        if len(mean) > 1:
            matrices[winner] = winner.unit(view.score) * mean
    if not matrices:
        return
    canvas = Canvas(len(matrices), height=1.7)
    everything = np.concatenate([matrix.ravel() for matrix in matrices.values()])
    limits: dict[str, Any] = {"vmin": np.nanmin(everything), "vmax": np.nanmax(everything)}
    for axes, (winner, matrix) in zip(canvas.panels, matrices.items(), strict=True):
        extent = (0.5, matrix.shape[1] + 0.5, matrix.shape[0] + 0.5, 0.5)
        image = axes.imshow(matrix, extent=extent, interpolation="none", **limits)
        axes.set(xlabel=label(view.axis_labels[0]), ylabel=label(view.axis_labels[1]))
        axes.set_title(folded(winner.label))
        axes.locator_params(integer=True, nbins=5)
    canvas.figure.colorbar(image, ax=canvas.panels, label=label(task.display.title(view.score)), shrink=0.8)
    yield canvas.picture(view.name, view.caption, task.unfinished)


def _lines(task: TaskComparison, view: Lines) -> Iterator[Chart]:
    marks = {} if view.joined else {"linestyle": "none", "marker": ".", "markersize": 2}
    (x_title, y_title), panels = view.axis_labels, []
    for winner in _with_detail(task, view.detail):
        series = [
            Series(f"{name}, seed {run.seed}".lstrip(", "), name, _nth_style(index) | marks, {"x": x}, y)
            for run in winner.finished[: None if view.joined else 1]
            for index, (name, (x, y)) in enumerate(run.details[view.detail].items())
        ]
        panels.append((Plot(y_title, {"x": XAxis(x_title, False)}, series, heading=winner.label), "x"))
    if panels:
        yield chart(caption("view_lines", view), task.unfinished, {view.name: panels})


def _shares(task: TaskComparison, view: Shares) -> Iterator[Chart]:
    panels = []
    for winner in task.featured:
        parts = {key: key.removeprefix(view.prefix) for key in winner.keys_from(view.prefix)}
        series = [
            replace(curve(winner, key, _nth_style(index)), name=part, label=part)
            for index, (key, part) in enumerate(parts.items())
        ]
        if series:
            plot = plot_of(task, view.prefix.rstrip("_"), series, heading=winner.label)
            panels.append((replace(plot, score=None), "oracle_cost"))
    if panels:
        yield chart(caption("view_curves", view), task.unfinished, {view.name: panels})


def _nth_style(index: int) -> dict[str, Any]:
    """Return matplotlib's ten colours, and then the same again with dashes."""
    return {"color": f"C{index % 10}", "linestyle": DASHES[index // 10 % len(DASHES)]}


def _with_detail(task: TaskComparison, name: str) -> list[MethodResult]:
    return [winner for winner in task.featured if winner.finished and name in winner.finished[0].details]


_DRAWERS: dict[type, Callable[[TaskComparison, Any], Iterator[Picture | Chart]]] = {
    Curves: _curves,
    Paths: _paths,
    Heatmap: _heatmaps,
    ImageSheet: _image_sheets,
    Lines: _lines,
    Shares: _shares,
}
