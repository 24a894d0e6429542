"""The winners' curves: the comparison, the v-frozen controls, and an ablation's panels."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bisweep.orchestrator.record.results import mean_and_error
from bisweep.orchestrator.record.trial import CurvePoint
from bisweep.orchestrator.report.data import Entry, Findings, scale, title
from bisweep.orchestrator.report.exhibits import Picture
from bisweep.orchestrator.report.figures.canvas import (
    Canvas,
    crop_spikes,
    heading,
    label,
    spans_widely,
    widen,
)
from bisweep.orchestrator.report.figures.looks import control_look, looks

X_TITLES = {"steps": "outer steps", "oracle_cost": "oracle cost (passes over train)", "seconds": "seconds"}
#: With more winners than this, the comparison shows the best of each method; the ablations show the rest.
MOST_LINES = 12
#: An exact zero is drawn here on a logarithmic axis.
FLOOR = 1e-16
BANDS = "Lines are means over seeds, and bands one standard error."
_LONGEST_SPAN = 8
_MARKERS = 4

Line = tuple[Entry, Mapping[str, Any]]


def band(entry: Entry, metric: str, against: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, the mean and its standard error, at the steps of the seed that took the fewest."""
    steps = column(min(entry.curves, key=lambda curve: curve[-1][0]), "steps")
    xs, ys = (
        np.array([np.interp(steps, column(curve, "steps"), column(curve, name)) for curve in entry.curves])
        for name in (against, metric)
    )
    ys *= scale(metric)
    error = ys.std(axis=0, ddof=1) / np.sqrt(len(ys)) if len(ys) > 1 else np.zeros(len(steps))
    return xs.mean(axis=0), ys.mean(axis=0), error


def column(curve: Sequence[CurvePoint], name: str) -> np.ndarray:
    """NaN where the figure is missing."""
    return np.array([step if name == "steps" else figures.get(name) for step, figures in curve], dtype=float)


def draw(findings: Findings, axes: Axes, lines: Sequence[Line], metric: str, against: str) -> None:
    bands = [(band(entry, metric, against), look) for entry, look in lines]
    log_y = scale(metric) == 1 and spans_widely(value for (_, mean, _), _ in bands for value in mean)
    ends = [x[-1] for (x, _, _), _ in bands if len(x) > 1 and x[-1] > 0]
    # On a linear axis, a cheap method would be a sliver beside a dear one.
    log_x = bool(ends) and max(ends) > _LONGEST_SPAN * min(ends)
    axes.set(xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
    for index, ((x, mean, error), look) in enumerate(bands):
        low, high = mean - error, mean + error
        if log_y:
            mean, high = np.maximum(mean, FLOOR), np.maximum(high, FLOOR)
            low = np.maximum(low, np.maximum(mean / 10, FLOOR))
        shown = x > 0 if log_x else x >= 0
        if len(x) == 1 and against == "steps":  # it took the whole stream at once
            axes.axhline(mean[0], **look)
            continue
        every = _marked(np.log(x[shown]) if log_x else x[shown], (index + 0.5) / len(bands))
        axes.plot(x[shown], mean[shown], **look, markevery=every)
        axes.fill_between(x[shown], low[shown], high[shown], color=look["color"], alpha=0.15, linewidth=0)
    if against == "steps" and not log_x:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    x_title = "tasks seen" if findings.is_stream and against == "steps" else X_TITLES[against]
    axes.set(xlabel=x_title, ylabel=label(title(metric)))


def drawable(entries: Sequence[Entry], metric: str, against: str) -> list[Line]:
    """A search's trials share a pack, and so have no seconds."""
    look = looks(entries)
    able = (
        entry for entry in entries if entry.records(metric) and (against == "steps" or entry.records(against))
    )
    return [(entry, look[entry.name]) for entry in able]


def compared(findings: Findings) -> list[Entry]:
    return findings.winners if len(findings.winners) <= MOST_LINES else findings.best_of_each_method()


def explain(canvas: Canvas, entries: Sequence[Entry], lines: Sequence[Line]) -> None:
    """The legend also says what is missing: a figure may be shown without its table."""
    for entry, look in lines:
        lost = len(entry.finished) < len(entry.runs)
        canvas.explain(entry.label + f" ({len(entry.finished)} of {len(entry.runs)} seeds)" * lost, look)
    for entry in entries:
        if entry.chosen is None:
            canvas.explain(f"{entry.name}: no result", {"linestyle": "none"})


def comparison(findings: Findings) -> Iterator[Picture]:
    entries = compared(findings)
    for number, metric in enumerate(_metrics(findings)):
        for against in X_TITLES:
            if not (lines := drawable(entries, metric, against)):
                continue
            canvas = Canvas(height=2.2)
            draw(findings, canvas.panels[0], lines, metric, against)
            explain(canvas, entries, lines)
            caption = f"The winners' {title(metric)}. {BANDS}"
            if _draw_controls(findings, canvas, metric):
                caption += " Grey lines are the controls' final values."
            if crop_spikes(canvas.panels[0]):
                caption += " Spikes run off the top."
            if against == "seconds":
                caption += " Each winner ran in a pack of its own; scoring is not counted."
            if len(entries) < len(findings.winners):
                caption += f" Each method is at its best {findings.plan['by']} on validation 2."
            stem = f"curves_{'accuracy_' * number}{against}"
            yield canvas.picture(stem, caption, bool(findings.unfinished))


def frozen_v(findings: Findings) -> Iterator[Picture]:
    metric = findings.criterion
    lines = drawable(compared(findings), metric, "steps")
    pairs = [(line, findings.frozen.get(line[0].name)) for line in lines]
    able = [(line, frozen) for line, frozen in pairs if frozen and frozen.records(metric)]
    if not able:
        return
    canvas = Canvas(len(able), height=1.7)
    frozen_look = {"color": "#222222", "linestyle": (0, (1, 1))}
    for axes, ((winner, look), frozen) in zip(canvas.panels, able, strict=True):
        draw(findings, axes, [(winner, look), (frozen, frozen_look)], metric, "steps")
        heading(axes, winner.label)
        if not axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel("")
    canvas.explain("the same settings, v frozen", frozen_look)
    caption = f"Each winner beside its v-frozen control. The gap is what learning v gains. {BANDS}"
    yield canvas.picture("frozen_v", caption, bool(findings.unfinished))


def ablations(findings: Findings) -> Iterator[Picture]:
    """For each method of a `--by` sweep: its curves at each value, and where each ends on test."""
    by, metric = findings.plan["by"], _metrics(findings)[0]
    for method in dict.fromkeys(entry.method for entry in findings.winners):
        entries = [entry for entry in findings.winners if entry.method == method]
        panels = {x: lines for x in ("steps", "seconds") if (lines := drawable(entries, metric, x))}
        if len(entries) < 2 or not panels:
            continue
        scores = findings.score_names[:1]
        canvas = Canvas(len(panels) + len(scores))
        for axes, (against, lines) in zip(canvas.panels, panels.items(), strict=False):
            draw(findings, axes, lines, metric, against)
        for score in scores:
            _draw_ends(findings, canvas.panels[-1], entries, score)
        explain(canvas, entries, panels["steps"])
        caption = f"{method} at each {by}, with its other settings tuned for each. {BANDS}"
        yield canvas.picture(f"ablation_{findings.stems[method]}", caption, bool(findings.unfinished))


def _marked(x: np.ndarray, stagger: float) -> list[int] | None:
    """A few points, evenly spaced. Staggered, so that lines which coincide can both be seen."""
    if len(x) <= 2 * _MARKERS:
        return None
    places = x[0] + (x[-1] - x[0]) * (np.arange(_MARKERS) + stagger) / _MARKERS
    return [int(np.abs(x - place).argmin()) for place in places]


def _draw_ends(findings: Findings, axes: Axes, entries: Sequence[Entry], score: str) -> None:
    by, look, means = findings.plan["by"], looks(entries), []
    for place, entry in enumerate(entries):
        if values := list(entry.scores(score).values()):
            found = mean_and_error(values)
            axes.errorbar(place, found["mean"], found["se"], capsize=2, **look[entry.name])
            means.append(found["mean"])
    ticks = [label(entry.name.removeprefix(f"{entry.method}[{by}=").removesuffix("]")) for entry in entries]
    axes.set_xticks(range(len(entries)), ticks, rotation=30 if sum(map(len, ticks)) > 24 else 0)
    axes.set(xlim=(-0.5, len(entries) - 0.5), xlabel=label(by), ylabel=label(title(f"test_{score}")))
    if spans_widely(means) and min(means) > 0:
        axes.set_yscale("log")
    widen(axes)


def _draw_controls(findings: Findings, canvas: Canvas, metric: str) -> bool:
    levels = [(entry, values) for entry in findings.controls if (values := entry.last(metric))]
    for index, (entry, values) in enumerate(levels):
        canvas.panels[0].axhline(statistics.fmean(values), zorder=1, **control_look(index))
        canvas.explain(entry.name, control_look(index))
    canvas.panels[0].autoscale(axis="y")
    return bool(levels)


def _metrics(findings: Findings) -> list[str]:
    """The criterion, then accuracy. A stream's final runs are scored on test alone."""
    if findings.is_stream:
        on_test = findings.criterion.replace("val2_", "test_", 1)
        return [on_test if any(entry.records(on_test) for entry in findings.winners) else findings.criterion]
    return list(dict.fromkeys([findings.criterion, "val2_accuracy"]))
