"""Curves and points as data, from which come a figure for a paper, its CSV file, and a chart on the page."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from bisweep.orchestrator.report.figures import scales
from bisweep.orchestrator.report.figures.canvas import Canvas, folded, label
from bisweep.orchestrator.report.figures.styles import OTHERS
from bisweep.orchestrator.report.items import Chart, Picture
from bisweep.orchestrator.report.markup import one_line, spreadsheet
from bisweep.tasks.display import Score

#: Curves whose ends are further apart than this factor get a logarithmic x axis.
_LONGEST_SPAN = 8
_MARKERS = 4


class XAxis(NamedTuple):
    title: str
    #: None leaves it to the curves' lengths.
    log: bool | None = None
    #: The names of evenly spaced places. Values on the axis are then their indices.
    listed: Sequence[str] = ()


@dataclass
class Series:
    #: What the CSV file calls it, and what the legend does.
    name: str
    label: str
    #: Keywords for `Axes.plot`.
    style: Mapping[str, Any]
    #: By what it can be drawn against. A series with none is a level line.
    xs: Mapping[str, Any]
    y: Any
    #: One standard error.
    error: Any = 0.0
    #: In a crowd it is grey on paper, and hidden at first on the page.
    minor: bool = False
    #: Points with no y stand in this row above the panel, counting from 1.
    above: int = 0

    def __post_init__(self) -> None:
        self.xs = {key: np.array(x, dtype=float) for key, x in self.xs.items()}
        self.y, self.error = np.broadcast_arrays(np.array(self.y, dtype=float), self.error)


@dataclass(eq=False)
class Plot:
    #: Of the y axis.
    title: str
    #: By their keys in `Series.xs`.
    axes: Mapping[str, XAxis]
    series: Sequence[Series]
    #: The score that y is, which may call for a logarithmic axis. Without one the axis is linear.
    score: Score | None = None
    heading: str = ""
    #: Larger values are drawn as this.
    ceiling: float = np.inf
    #: The bottom and the top of the y axis. With left and right ends too, both axes have one scale.
    limits: Sequence[float] | None = None
    x_limits: Sequence[float] | None = None

    def __post_init__(self) -> None:
        heights = (min(y, self.ceiling) for series in self.series for y in series.y)
        #: That of a logarithmic y axis, or None for a linear one.
        self.floor = scales.log_floor(self.score, heights) if self.score else None

    def heights(self, series: Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a line and the edges of its band, all kept above the floor of a logarithmic axis."""
        y = series.y.clip(self.floor, self.ceiling)
        return y, (y - series.error).clip(min=y / 3 if self.floor else -np.inf), y + series.error

    def has_log_x(self, against: str) -> bool:
        """Whether the axis is logarithmic. On a linear one, a cheap method is a sliver beside a dear one."""
        if (log := self.axes[against].log) is not None:
            return log
        ends = [x[-1] for series in self.series if len(x := series.xs.get(against, ())) > 1 and x[-1] > 0]
        return bool(ends and max(ends) > _LONGEST_SPAN * min(ends))

    def draw(self, canvas: Canvas, axes: Axes, against: str) -> None:
        axis, log_x = self.axes[against], self.has_log_x(against)
        axes.set(xscale="log" if log_x else "linear", yscale="log" if self.floor else "linear")
        for index, series in enumerate(self.series):
            self._draw_series(axes, series, against, stagger=(index + 0.5) / len(self.series))
            if series.label and not series.minor:
                canvas.explain(series.label, series.style)
        if others := sum(series.minor for series in self.series):
            canvas.explain(f"{others} more", OTHERS)
        if axis.listed:
            scales.listed_ticks(axes, [label(name) for name in axis.listed])
        elif against in ("steps", "trials") and not log_x:
            scales.whole_ticks(axes.xaxis)
        axes.set(xlabel=label(axis.title), ylabel=folded(self.title, canvas.label_width))
        if self.limits:
            axes.set(ylim=self.limits)
        else:
            scales.widen(axes)
        if self.x_limits:
            axes.set(xlim=self.x_limits, aspect="equal")
        if self.title == "rank":
            scales.whole_ticks(axes.yaxis)
        axes.set_title(folded(self.heading))

    def _draw_series(self, axes: Axes, series: Series, against: str, stagger: float) -> None:
        (y, low, high), style = self.heights(series), dict(OTHERS if series.minor else series.style)
        if (x := series.xs.get(against)) is None or (len(y) == 1 and against == "steps"):
            if len(y) == 1:  # a level, or a method that took a whole stream at once
                axes.axhline(y[0], **style)
            return
        is_log = axes.get_xscale() == "log"
        x = np.where(x > 0, x, np.nan) if is_log else x
        if style.get("linestyle") != "none":
            axes.plot(x, y, **style, markevery=_marked(np.log(x) if is_log else x, stagger))
            if series.error.any() and not series.minor:
                axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
            return
        if self.axes[against].listed and len(x) > 1:  # spread a little, so that they can be counted
            x = x + np.random.default_rng(0).uniform(-0.2, 0.2, len(x))
        if series.above:
            row = np.full(len(x), 0.98 + 0.08 * series.above)
            axes.plot(x, row, **style, transform=axes.get_xaxis_transform(), clip_on=False, scaley=False)
        else:
            axes.errorbar(x, y, (y - low, high - y) if series.error.any() else None, **style)

    def to_json(self, against: str) -> dict[str, Any]:
        """Return what `templates/page.js` draws, at first `against` this axis."""
        return {
            "title": self.title,
            "heading": self.heading,
            "log": bool(self.floor),
            "limits": self.limits,
            "against": against,
            "axes": [
                {"key": key, "title": x.title, "log": self.has_log_x(key)} for key, x in self.axes.items()
            ],
            "series": [self._series_to_json(series) for series in self.series],
        }

    def _series_to_json(self, series: Series) -> dict[str, Any]:
        y, low, high, error, *xs = (
            [float(f"{value:.6g}") if np.isfinite(value) else None for value in values]
            for values in (*self.heights(series), series.error, *series.xs.values())
        )
        style = {**series.style, "color": to_hex(series.style["color"])}
        about = {"label": one_line(series.label), "style": style, "minor": series.minor}
        heights = {"y": y, "low": low, "high": high, "error": error}
        return {**about, "xs": dict(zip(series.xs, xs, strict=True)), **heights}


#: A plot, and the key of the axis to draw it against.
Panel = tuple[Plot, str]


def printed(stem: str, caption: str, unfinished: str, panels: Sequence[Panel]) -> Picture:
    """Draw a figure for a paper, with its points as CSV."""
    alike = len({(plot.title, bool(plot.floor)) for plot, _ in panels}) == 1
    canvas = Canvas(len(panels), height=2.2 if len(panels) < 3 else 1.7, sharey=alike)
    for index, (plot, against) in enumerate(panels):
        plot.draw(canvas, canvas.panels[index], against)
        if alike and index % canvas.columns:
            canvas.panels[index].set_ylabel("")
    picture = canvas.picture(stem, caption, unfinished)
    picture.contents["csv"] = _as_csv(dict(panels))
    return picture


def chart(caption: str, unfinished: str, figures: Mapping[str, Sequence[Panel]], first: str = "") -> Chart:
    """Make a picture of each of the `figures`, by stem, and one chart of all their curves.

    The chart begins against the axis `first`, or else against that of the first panel.
    """
    axes: dict[Plot, str] = {}
    for plot, against in (panel for panels in figures.values() for panel in panels):
        if not plot.axes[against].listed:
            axes.setdefault(plot, first if first in plot.axes else against)
    if any(plot.limits for plot in axes):
        caption += " Spikes run off the panel."
    pictures = [printed(stem, caption, unfinished, panels) for stem, panels in figures.items()]
    return Chart(caption, [plot.to_json(against) for plot, against in axes.items()], pictures)


def _as_csv(plots: Iterable[Plot]) -> bytes:
    """Return a row for each point, with nothing rounded, floored or cropped."""
    frames = []
    for plot in plots:
        for series in (series for series in plot.series if series.name):
            names = {"panel": plot.heading, "series": series.name, "score": plot.title}
            columns: dict[str, Any] = {column: spreadsheet(name) for column, name in names.items() if name}
            for key, x in series.xs.items():
                listed = plot.axes[key].listed
                columns[spreadsheet(key)] = [spreadsheet(listed[int(index)]) for index in x] if listed else x
            frames.append(pd.DataFrame(columns | {"value": series.y, "se": series.error}))
    return pd.concat(frames).to_csv(index=False, lineterminator="\n").encode()


def _marked(x: np.ndarray, stagger: float) -> list[int] | None:
    """Choose a few points, evenly spaced. They are staggered, so that lines which coincide can be seen."""
    if np.isfinite(x).sum() <= 2 * _MARKERS:
        return None
    places = np.nanmin(x) + (np.nanmax(x) - np.nanmin(x)) * (np.arange(_MARKERS) + stagger) / _MARKERS
    return [int(np.nanargmin(np.abs(x - place))) for place in places]
