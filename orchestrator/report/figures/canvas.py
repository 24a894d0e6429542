"""Figures at their printed size, so that their text is as large in a paper as it is here."""

import io
import math
import re
import textwrap
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from bisweep.orchestrator.report.figures.scales import log_ticks
from bisweep.orchestrator.report.items import Picture
from bisweep.orchestrator.report.markup import plotted

#: In inches: one column, and both, of a two-column paper.
COLUMN, PAGE = 3.25, 6.75
_LONGEST_LABEL = 48
_HEADING_WIDTH = 18
_MOST_COLUMNS = 4


def style() -> AbstractContextManager[None]:
    """Draw in our style alone, whatever the user's matplotlibrc says."""
    return matplotlib.style.context(["default", Path(__file__).parents[1] / "templates" / "paper.mplstyle"])


def label(text: str) -> str:
    """Return text for a figure, cut in the middle if long: the names of an ablation differ at their ends."""
    half = _LONGEST_LABEL // 2
    return plotted(text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}")


def folded(text: str, width: int = _HEADING_WIDTH) -> str:
    """Return text in lines that fit a panel, broken between a method and its `--by` values if it can be."""
    parts = re.split(r"(?=\[)|(?<=,)", label(text)) if len(text) > width else [label(text)]
    return "\n".join(line for part in parts for line in textwrap.wrap(part, width))


class Canvas:
    """A grid of panels, with one legend below them."""

    def __init__(self, panels: int = 1, height: float = 2.0, width: float = 0.0, **sharing: Any) -> None:
        rows = math.ceil(panels / _MOST_COLUMNS)
        self.columns = math.ceil(panels / rows)
        self.width = width or (COLUMN if self.columns == 1 else min(PAGE, 2.5 * self.columns))
        self.figure = Figure(figsize=(self.width, height * rows), layout="compressed")
        grid = list(self.figure.subplots(rows, self.columns, squeeze=False, **sharing).flat)
        for spare in grid[panels:]:
            spare.remove()
        self.panels: list[Axes] = grid[:panels]
        #: The characters that fit along a y axis.
        self.label_width = round(13 * height)
        self._legend: dict[str, Line2D] = {}

    def explain(self, text: str, style: Mapping[str, Any]) -> None:
        self._legend[label(text)] = Line2D([], [], **style)

    def picture(self, stem: str, caption: str, unfinished: str) -> Picture:
        for axes in self.panels:
            for axis, most in ((axes.xaxis, 4 if self.columns > 2 else 6), (axes.yaxis, 7)):
                if axis.get_scale() == "log":
                    log_ticks(axis, most)
        if unfinished:
            self.figure.suptitle("unfinished sweep", x=0.99, ha="right", color="#B00020", fontsize=7)
        if self._legend:
            self._add_legend()
        png, pdf = io.BytesIO(), io.BytesIO()
        # Laid out once, for both files: with an engine of its own, a figure is drawn twice for each.
        ConstrainedLayoutEngine(compress=True).execute(self.figure)
        self.figure.set_layout_engine(None)
        self.figure.savefig(png, format="png")
        self.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return Picture(stem, caption, self.width, {"pdf": pdf.getvalue(), "png": png.getvalue()})

    def _add_legend(self) -> None:
        """Add the legend below, and grow the figure by its height so that the panels keep theirs."""
        inches = [0.42 + 0.056 * len(name) for name in self._legend]
        columns = len(inches) if sum(inches) <= self.width else max(1, int(self.width / max(inches)))
        blanks = [""] * len(self._legend)
        legend = self.figure.legend(self._legend.values(), blanks, loc="outside lower center", ncols=columns)
        # Set afterwards: some matplotlibs drop a label that starts with an underscore.
        for text, name in zip(legend.get_texts(), self._legend, strict=True):
            text.set_text(name)
        lines = math.ceil(len(blanks) / columns)
        self.figure.set_figheight(self.figure.get_figheight() + 0.1 + 0.135 * lines)
