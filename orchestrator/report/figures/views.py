"""The views that belong to one task. Each appears when the runs have recorded what it needs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bisweep.orchestrator.report.data import Entry, Findings
from bisweep.orchestrator.report.exhibits import Picture
from bisweep.orchestrator.report.figures.canvas import Canvas, heading, label
from bisweep.orchestrator.report.figures.curves import FLOOR, column, compared, draw, drawable, explain
from bisweep.orchestrator.report.figures.looks import looks

_DISTANCES = {
    "f_distance": "|f − f*|",
    "g_distance": "|g − g*|",
    "theta_distance": "‖θ − θ*‖",
    "v_distance": "‖v − v*‖",
}
_SHEET_COLUMNS = 8
_POINT: dict[str, Any] = {"linestyle": "none", "color": "black"}
_LANDMARKS: dict[str, dict[str, Any]] = {
    "points": _POINT | {"marker": ".", "color": "#666666"},
    "target": _POINT | {"marker": "x", "markersize": 5},
    "optimum": _POINT | {"marker": "*", "markersize": 8, "fillstyle": "none", "markeredgewidth": 0.6},
}


def coreset_paths(findings: Findings) -> Iterator[Picture]:
    entries = _with_detail(compared(findings), "hull")
    if not entries:
        return
    canvas, look = Canvas(len(entries), height=1.7), looks(compared(findings))
    estimate: dict[str, Any] = {"color": "#222222", "linewidth": 0.7, "linestyle": (0, (2, 1))}
    start: dict[str, Any] = _POINT | {"marker": "s", "fillstyle": "none", "markersize": 4}
    end: dict[str, Any] = _POINT | {"marker": "o", "markersize": 4}
    for axes, entry in zip(canvas.panels, entries, strict=True):
        details, curve, colour = entry.finished[0].details, entry.curves[0], look[entry.name]["color"]
        axes.fill(*np.transpose(details["hull"]), facecolor="#EEEEEE", edgecolor="#999999", linewidth=0.6)
        x, y = column(curve, "theta_0"), column(curve, "theta_1")
        axes.plot(x, y, color=colour)
        if entry.records("theta_hat_0"):
            axes.plot(column(curve, "theta_hat_0"), column(curve, "theta_hat_1"), **estimate)
            canvas.explain("θ̂, the inner estimate", estimate)
        axes.plot(x[0], y[0], **start)
        axes.plot(x[-1], y[-1], **end | {"color": colour})
        for name, mark in _LANDMARKS.items():
            axes.plot(*np.atleast_2d(details[name]).T, **mark)
        axes.set(xlabel="θ₁", ylabel="θ₂", aspect="equal", xlim=(-3.6, 4.2), ylim=(-2.6, 4.4))
        heading(axes, entry.label)
    for name, mark in {"start": start, "end": end, **_LANDMARKS}.items():
        canvas.explain(name, mark)
    caption = (
        "The path of θ over the points' convex hull. The optimum is the hull's point nearest the target."
    )
    if missing := [entry.name for entry in compared(findings) if not entry.finished]:
        caption += f" No run has finished for {', '.join(missing)}."
    yield canvas.picture("coreset_paths", caption, bool(findings.unfinished))


def distances(findings: Findings) -> Iterator[Picture]:
    lines = drawable(compared(findings), "f_distance", "seconds")
    if not lines or not all(entry.records(metric) for entry, _ in lines for metric in _DISTANCES):
        return
    canvas = Canvas(len(_DISTANCES), height=1.7)
    for axes, (metric, name) in zip(canvas.panels, _DISTANCES.items(), strict=True):
        draw(findings, axes, lines, metric, "seconds")
        axes.set_ylabel(name)
    explain(canvas, compared(findings), lines)
    caption = f"How far f, g, θ and v stand from their optimal values. Less than {FLOOR:g} is drawn as that."
    yield canvas.picture("distances", caption, bool(findings.unfinished))


def lowest_weighted(findings: Findings) -> Iterator[Picture]:
    for entry in _with_detail(findings.best_of_each_method(), "lowest_weighted"):
        run = entry.finished[0]
        sheet = run.details["lowest_weighted"]
        rows = math.ceil(len(sheet["images"]) / _SHEET_COLUMNS)
        canvas = Canvas(height=0.25 + 0.53 * rows)
        axes = canvas.panels[0]
        for index, (image, given, true) in enumerate(
            zip(sheet["images"], sheet["given"], sheet["true"], strict=True)
        ):
            left, top = index % _SHEET_COLUMNS, 1.35 * (index // _SHEET_COLUMNS)
            axes.imshow(
                image,
                "gray",
                vmin=0,
                vmax=255,
                extent=(left, left + 0.9, top + 0.9, top),
                interpolation="none",
            )
            text, colour = (str(given), "black") if given == true else (f"{given} ({true})", "#B00020")
            axes.text(left + 0.45, top + 0.96, text, color=colour, ha="center", va="top", fontsize=7)
        axes.set(xlim=(0, _SHEET_COLUMNS - 0.1), ylim=(1.35 * rows, 0), title=label(entry.label))
        axes.set_axis_off()
        wrong = sum(given != true for given, true in zip(sheet["given"], sheet["true"], strict=True))
        caption = (
            f"The {len(sheet['images'])} training images that {entry.name} weights least on seed {run.seed} "
            f"(weights up to {max(sheet['weights']):.2g}; among equals, those that it fits worst), each with "
            f"its given label. {wrong} of those labels are wrong, and have the true label in brackets."
        )
        yield canvas.picture(
            f"lowest_weighted_{findings.stems[entry.name]}", caption, bool(findings.unfinished)
        )


def accuracy_matrices(findings: Findings) -> Iterator[Picture]:
    matrices = [
        (
            entry,
            100 * np.array([run.details["accuracy_matrix"] for run in entry.finished], dtype=float).mean(0),
        )
        for entry in _with_detail(compared(findings), "accuracy_matrix")
    ]
    matrices = [(entry, matrix) for entry, matrix in matrices if len(matrix) > 1]
    if not matrices:
        return
    canvas = Canvas(len(matrices), height=1.7)
    everything = np.concatenate([matrix.ravel() for _, matrix in matrices])
    limits: dict[str, Any] = {"vmin": np.nanmin(everything), "vmax": np.nanmax(everything)}
    for axes, (entry, matrix) in zip(canvas.panels, matrices, strict=True):
        rows, columns = matrix.shape
        image = axes.imshow(
            matrix, extent=(0.5, columns + 0.5, rows + 0.5, 0.5), interpolation="none", **limits
        )
        axes.set(xlabel="task scored", ylabel="tasks seen")
        axes.locator_params(integer=True, nbins=5)
        heading(axes, entry.label)
    canvas.figure.colorbar(image, ax=canvas.panels, label="test accuracy (%)", shrink=0.8)
    caption = (
        "The accuracy on each task as the stream goes on, as a mean over seeds. Forgetting fades a column."
    )
    yield canvas.picture("accuracy_matrices", caption, bool(findings.unfinished))


def _with_detail(entries: list[Entry], name: str) -> list[Entry]:
    return [entry for entry in entries if entry.finished and name in entry.finished[0].details]
