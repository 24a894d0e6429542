"""Figures of the search: which settings mattered, each one's effect, and what smaller budgets reach."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bisweep.orchestrator.analysis.budgets import RanksByBudget, by_trials, is_adaptive
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.model.budget import RUNGS
from bisweep.orchestrator.report.captions import caption
from bisweep.orchestrator.report.figures.canvas import COLUMN, PAGE, Canvas, label
from bisweep.orchestrator.report.figures.curves import SPENT_TITLES
from bisweep.orchestrator.report.figures.plots import Plot, Series, XAxis, chart, printed
from bisweep.orchestrator.report.figures.styles import POINTS, STAIRS, method_style, styles
from bisweep.orchestrator.report.items import Chart, Picture
from bisweep.orchestrator.report.stems import file_stem
from bisweep.orchestrator.report.tables.search import Importances, axis_title, drawn
from bisweep.search_spaces.axes import Range
from bisweep.search_spaces.method_space import short

_STOPPED = {"pruned": "#666666", "diverged": "#B00020", "failed": "#000000"}
_WINNER = POINTS | {"marker": "*", "markersize": 8, "color": "black", "zorder": 3}
_EARLY = POINTS | {"marker": ".", "color": "#999999", "alpha": 0.5, "zorder": 1}
#: A trial that ends this many times worse than the task's starting point would flatten all the others.
_WORST_SHOWN = 3


def sensitivity(task: TaskComparison) -> Iterator[Picture]:
    for winner in task.winners if task.spec.by else task.featured:
        if winner.searched and any(run.status != "unfinished" for run in winner.trials):
            plot = _trials(task, winner)
            is_cut = any((series.y > plot.ceiling).any() for series in plot.series)
            about = caption("sensitivity_figure", winner, is_cut and plot.ceiling)
            panels = [(plot, name) for name in plot.axes]
            yield printed(f"sensitivity_{file_stem(task, winner.name)}", about, task.unfinished, panels)


def _trials(task: TaskComparison, winner: MethodResult) -> Plot:
    """Plot a method's trials, with an axis for each setting that was searched."""
    key, runs, style = task.criterion, winner.trials, method_style(winner.method)
    finals = np.array([winner.final_value(run, key) for run in runs], dtype=float)
    axes, places, series = {}, {}, []
    for name, axis in winner.searched.items():
        found = [drawn(run, name, axis) for run in runs]
        if isinstance(axis, Range):
            axes[name], places[name] = XAxis(name, axis.log), found
            continue
        values = sorted({*axis.values, *found})
        axes[name] = XAxis(axis_title(name, axis), False, [*map(short, values)])
        places[name] = [values.index(value) for value in found]
        best = pd.Series(finals).groupby(places[name]).agg("max" if task.spec.criterion.maximise else "min")
        series.append(Series("", "", {"color": style["color"]}, {name: best.index}, best))

    def add(
        name: str, text: str, marks: dict[str, Any], y: np.ndarray, chosen: Sequence[bool], above: int = 0
    ) -> None:
        if any(chosen):
            xs = {setting: np.compress(chosen, x) for setting, x in places.items()}
            series.append(Series(name, text, marks, xs, np.compress(chosen, y), above=above))

    finished = [run.status == "finished" for run in runs]
    add("finished", f"a trial of {winner.title}", style | POINTS | {"alpha": 0.5}, finals, finished)
    if any(run.status == "pruned" for run in runs):
        # The one point at which the pruned and the finished can be compared like for like.
        early = np.array([run.rungs[0] if run.rungs else None for run in runs], dtype=float)
        reached = [bool(run.rungs) for run in runs]
        add("first rung", f"at {RUNGS[0]:.0%} of the budget", _EARLY, winner.unit(key) * early, reached)
    text = "best so far" if winner.provisional else "winner"
    add("winner", text, _WINNER, finals, [run is winner.chosen for run in runs])
    for row, status in enumerate(status for status in _STOPPED if any(run.status == status for run in runs)):
        marks = POINTS | {"marker": "|", "markersize": 5, "color": _STOPPED[status]}
        add(status, status, marks, finals, [run.status == status for run in runs], above=row + 1)
    ceiling = _ceiling(task, winner)
    return Plot(task.display.title(key), axes, series, task.display.score(key), ceiling=ceiling)


def importance(task: TaskComparison, importances: Importances) -> Iterator[Picture]:
    if not importances:
        return
    shares = 100 * pd.DataFrame(importances.values())
    names = shares.sum().sort_values(ascending=False).index
    grid = shares[names].to_numpy()
    canvas = Canvas(height=0.9 + 0.18 * len(grid), width=min(PAGE, max(COLUMN, 1.2 + 0.24 * len(names))))
    axes = canvas.panels[0]
    edges = (np.arange(count + 1) - 0.5 for count in (len(names), len(grid)))
    axes.pcolormesh(*edges, grid, cmap="Blues", vmin=-8, vmax=100, edgecolors="white", linewidth=0.5)
    text: dict[str, Any] = {"ha": "center", "va": "center_baseline", "fontsize": 7, "in_layout": False}
    for row, place in np.argwhere(np.isfinite(grid)):
        share = grid[row, place]
        axes.text(place, row, f"{share:.0f}", color="white" if share > 55 else "black", **text)
    axes.set_xticks(range(len(names)), map(label, names), rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(grid)), [label(winner.title) for winner in importances])
    axes.set(frame_on=False, ylim=(len(grid) - 0.5, -0.5), title="importance (%)")
    axes.tick_params(length=0)
    yield canvas.picture("importance", caption("importance"), task.unfinished)


def tuning_budget(task: TaskComparison) -> Iterator[Chart]:
    if reached := by_trials(task):
        series = [_line(task, own, {"trials": range(1, len(y) + 1)}, y, STAIRS) for own, y in reached.items()]
        axes = {"trials": XAxis(SPENT_TITLES["trials"], max(map(len, reached.values())) > 50)}
        key = task.criterion
        plot = Plot(f"best {task.display.title(key)}", axes, series, task.display.score(key))
        plot.ceiling = max(_ceiling(task, winner) for winner in reached)
        about = caption("tuning_budget", task, is_adaptive(task))
        yield chart(about, task.unfinished, {"tuning_budget": [(plot, "trials")]})


def ranks(task: TaskComparison, tables: Sequence[RanksByBudget]) -> Iterator[Picture]:
    panels, last = [], max((len(table.ranks) for table in tables), default=0)
    for table in (table for table in tables if len(table.budgets) > 1):
        xs = {table.spent: table.budgets}
        series = [_line(task, winner, xs, y, {}) for winner, y in table.ranks.items()]
        axes = {table.spent: XAxis(SPENT_TITLES[table.spent], log=True)}
        panels.append((Plot("rank", axes, series, limits=(last + 0.4, 0.6)), table.spent))
    if panels:
        yield printed("ranking_by_budget", caption("ranks_figure", task), task.unfinished, panels)


def _line(
    task: TaskComparison, winner: MethodResult, xs: dict[str, Any], y: Any, style: dict[str, Any]
) -> Series:
    own = styles(task.featured).get(winner.name) or method_style(winner.method)
    return Series(winner.name, winner.label, own | style, xs, y, minor=winner not in task.featured)


def _ceiling(task: TaskComparison, winner: MethodResult) -> float:
    """Return the worst value of the criterion to draw."""
    criterion = task.spec.criterion
    if criterion.maximise or not winner.records(criterion.own):
        return np.inf
    heights = winner.band(criterion.own, "steps")[1]
    return _WORST_SHOWN * max(heights[0], heights[-1]) if heights[0] > 0 else np.inf
