"""Figures of the ranking, on one task and over several."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bisweep.orchestrator.analysis.budgets import cost_ratios, score_ratios
from bisweep.orchestrator.analysis.comparison import Comparison, Standing, TaskComparison
from bisweep.orchestrator.report.captions import caption
from bisweep.orchestrator.report.figures.canvas import COLUMN, Canvas, label
from bisweep.orchestrator.report.figures.plots import Plot, Series, XAxis, chart
from bisweep.orchestrator.report.figures.scales import log_floor, whole_ticks
from bisweep.orchestrator.report.figures.styles import POINTS, STAIRS, control_style, styles
from bisweep.orchestrator.report.items import Chart, Picture

_TICK = POINTS | {"marker": "|", "color": "#777777", "markersize": 6}
_RING = POINTS | {"marker": "o", "color": "#222222", "fillstyle": "none"}
_CONTROL = {"marker": "s", "color": "#666666"}
#: A profile ends about here, so that one huge factor does not hide the others.
_WIDEST_FACTOR = 100


class _Ladder(Canvas):
    """A row for each method, and then for `others`. If `tested`, those level with the first are shaded."""

    def __init__(self, standings: Sequence[Standing], tested: bool, others: Sequence[str] = ()) -> None:
        titles = [*(own.title for own in standings), *others]
        width = max(COLUMN, 2.0 + 0.062 * max(len(label(title)) for title in titles))
        super().__init__(height=0.6 + 0.17 * max(len(titles), 4), width=width)
        self.axes = axes = self.panels[0]
        axes.set_yticks(range(len(titles)), map(label, titles))
        axes.set_ylim(len(titles) - 0.5, -0.5)
        axes.tick_params(axis="y", length=0)
        for row, own in enumerate(standings):
            if own.value is None:
                axes.text(0.02, row, "no result", transform=axes.get_yaxis_transform(), va="center", size=7)
            elif tested and (row == 0 or own.name in standings[0].tied_with):
                axes.axhspan(row - 0.5, row + 0.5, color="#FFF1CC", linewidth=0, zorder=0)

    def mark(self, row: int, values: Sequence[float], style: Mapping[str, Any], meaning: str) -> None:
        self.axes.plot(values, [row] * len(values), **style)
        self.explain(meaning, style)

    def bar(self, row: int, mean: float, ends: Sequence[float], style: Mapping[str, Any]) -> None:
        self.axes.plot(ends, [row, row], color=style["color"])
        self.axes.plot(mean, row, **dict[str, Any](style, markersize=5))


def ranking(task: TaskComparison) -> Iterator[Picture]:
    if len(task.standings) < 2 or task.standings[0].value is None:
        return
    controls = [control for control in task.controls if task.scored and task.scores(control)]
    ladder = _Ladder(task.standings, task.is_tested, [own.title for own in controls])
    style = styles(task.winners)
    scores = {result: [*task.scores(result).values()] for result in (*task.contestants, *controls)}
    floor = log_floor(task.display.score(task.measure), (score for own in scores.values() for score in own))
    least = floor or -math.inf
    ladder.axes.set(xscale="log" if floor else "linear", xlabel=label(task.display.title(task.measure)))
    for row, (result, own) in enumerate(scores.items()):
        if len(own) > 1:
            meaning = "one search" if task.is_tested else "one seed"
            ladder.mark(row, [max(score, least) for score in own], _TICK, meaning)
        if found := task.estimate(result):
            mean, error = max(found.mean, least), found.se or 0.0
            ends = max(mean - error, min(own), least), mean + error
            ladder.bar(row, mean, ends, _CONTROL if result in controls else style[result.name])
        # Under retraining the ring is the method's own θ, and otherwise its settings with v frozen.
        twin, key = (result, task.own_measure) if task.own_measure else (task.frozen.get(result.name), "")
        if task.scored and twin and result not in controls and (ring := task.estimate(twin, key)):
            ladder.mark(row, [max(ring.mean, least)], _RING, "its own θ" if key else "v frozen")
    yield ladder.picture("ranking", caption("ranking_figure", task), task.unfinished)


def overall(comparison: Comparison) -> Iterator[Picture]:
    tasks, standings = comparison.tasks, comparison.standings
    if len(standings) < 2:
        return
    ladder, style = _Ladder(standings, comparison.is_tested), styles(comparison.winners)
    for row, own in enumerate(standings):
        if own.value is not None:
            ends = own.bounds if comparison.is_tested else [own.value] * 2
            ladder.bar(row, own.value, ends, style[own.name])
    ladder.axes.set(xlabel=f"mean rank over {len(tasks)} tasks", xlim=(0.6, len(standings) + 0.4))
    whole_ticks(ladder.axes.xaxis)
    yield ladder.picture("ranking", caption("overall_figure", comparison), comparison.unfinished)


def by_setting(comparison: Comparison) -> Iterator[Chart]:
    """Chart the scores against the one numeric setting in which the tasks differ, if there is one."""
    name, first, panels = comparison.varied_setting, comparison.tasks[0], []
    if not name or not first.scored:
        return
    style = styles(comparison.winners) | {own.name: control_style(n) for n, own in enumerate(first.controls)}
    for key in first.both_scores:
        series = []
        for result in (*comparison.winners, *first.controls):
            found = comparison.estimates(result.name, key).items()
            if rows := sorted((task.spec.task_settings[name], own.mean, own.se or 0) for task, own in found):
                x, mean, error = np.transpose(rows)
                minor = not result.is_control and result.name not in comparison.featured
                line = Series(result.name, result.title, style[result.name], {name: x}, mean, error, minor)
                series.append(line)
        plot = Plot(first.display.title(key), {name: XAxis(name, False)}, series, first.display.score(key))
        panels.append((plot, name))
    yield chart(caption("by_setting", name), comparison.unfinished, {"by_setting": panels})


def profiles(comparison: Comparison) -> Iterator[Chart]:
    style = styles(comparison.winners)
    for name, ratios_of in {"score": score_ratios, "cost": cost_ratios}.items():
        ratios = {task.name: found for task in comparison.tasks if (found := ratios_of(task))}
        if not ratios or len(style) < 2:
            continue
        shown = [ratio for task in ratios.values() for ratio in task.values() if ratio <= _WIDEST_FACTOR]
        end, series = max(1.1, max(shown, default=1) ** 1.1), []
        for own in comparison.standings:
            factors = np.array([task.get(own.name, math.inf) for task in ratios.values()])
            steps = [1.0, *sorted(factors[factors <= end]), end]
            shares = [100 * (factors <= step).mean() for step in steps]
            stairs, minor = style[own.name] | STAIRS, own.name not in comparison.featured
            series.append(Series(own.name, own.title, stairs, {"τ": steps}, shares, minor=minor))
        plot = Plot("tasks (%)", {"τ": XAxis(f"τ, a factor on the best {name}", log=True)}, series)
        about = caption("profile", name, [task.name for task in comparison.tasks if task.name not in ratios])
        yield chart(about, comparison.unfinished, {f"profile_{name}": [(plot, "τ")]})
