"""Figures of the ranking: on one task, at smaller budgets, and over several tasks."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bisweep.orchestrator.analysis.budgets import RanksByBudget, cost_ratios, score_ratios
from bisweep.orchestrator.analysis.comparison import (
    LEADERS,
    MOST_FEATURED,
    Comparison,
    Standing,
    TaskComparison,
)
from bisweep.orchestrator.report.figures.canvas import Canvas, label
from bisweep.orchestrator.report.figures.lines import SPENT_TITLES
from bisweep.orchestrator.report.figures.scales import log_floor, whole_ticks
from bisweep.orchestrator.report.figures.styles import OTHERS, control_style, styles
from bisweep.orchestrator.report.items import Picture

_TICK: dict[str, Any] = {"marker": "|", "color": "#777777", "linestyle": "none", "markersize": 6}
_FROZEN: dict[str, Any] = {"marker": "o", "color": "#222222", "linestyle": "none", "fillstyle": "none"}
_TIED = "#FFF1CC"
#: A profile ends about here, so that one huge factor does not hide the others.
_WIDEST_FACTOR = 100


def ranking(task: TaskComparison) -> Iterator[Picture]:
    standings, winners = task.standings, {each.name: each for each in task.winners}
    if len(standings) < 2 or standings[0].value is None:
        return
    canvas, axes = _ladder(standings, task.is_tested)
    scores = {each: list(task.scores(each).values()) for each in task.winners}
    if task.scored:
        scores |= {each: list(task.scores(each).values()) for each in (*task.frozen.values(), *task.controls)}
    floor = log_floor(task.display.score(task.measure), (score for own in scores.values() for score in own))
    axes.set(xscale="log" if floor else "linear", xlabel=label(task.display.title(task.measure)))
    scores = {each: [max(score, floor or -math.inf) for score in own] for each, own in scores.items() if own}
    style = styles(task.winners)
    for row, standing in enumerate(standings):
        if (own := scores.get(winners[standing.name])) and (found := task.estimate(winners[standing.name])):
            mean, error = max(found.mean, min(own)), found.se or 0.0
            if len(set(own)) > 1:
                axes.plot(own, [row] * len(own), **_TICK)
                canvas.explain("one search" if task.is_tested else "one seed", _TICK)
                ends = [max(mean - error, min(own)), mean + error]
                axes.plot(ends, [row, row], color=style[standing.name]["color"])
            axes.plot(mean, row, **dict[str, Any](style[standing.name], markersize=5))
        if (frozen := task.frozen.get(standing.name)) in scores:
            axes.plot(statistics.fmean(scores[frozen]), row, **_FROZEN)
            canvas.explain("v frozen", _FROZEN)
    for index, control in enumerate(each for each in task.controls if each in scores):
        level = task.estimate(control)
        axes.axvline(
            max(level.mean if level else 0.0, min(scores[control])), zorder=1, **control_style(index)
        )
        canvas.explain(control.title, control_style(index))
    axes.autoscale(axis="x")
    caption = "The settings found for each method, best first: the mean over seeds, with one standard error."
    if task.is_tested:
        caption = (
            "The methods, best first: the mean over searches, with one standard error. Those in shaded rows "
            "cannot be told apart from the first."
        )
    yield canvas.picture("ranking", caption, task.unfinished)


def by_budget(task: TaskComparison, tables: Sequence[RanksByBudget]) -> Iterator[Picture]:
    if not (tables := [table for table in tables if len(table.budgets) > 1]):
        return
    style, most = styles(task.featured), max(len(table.ranks) for table in tables)
    canvas = Canvas(len(tables), height=min(1.2 + 0.1 * most, 3.0), sharey=True)
    for axes, table in zip(canvas.panels, tables, strict=True):
        for winner, ranks in table.ranks.items():
            axes.plot(table.budgets, np.array(ranks, dtype=float), **style.get(winner.name, OTHERS))
        axes.update_datalim([(budget, 1) for budget in table.budgets])
        axes.set(xscale="log", xlabel=SPENT_TITLES[table.spent], ylim=(most + 0.4, 0.6))
    canvas.panels[0].set(
        ylabel="rank", yticks=range(1, most + 1) if most <= MOST_FEATURED else [1, *range(5, most + 1, 5)]
    )
    for winner in task.featured:
        canvas.explain(winner.label, style[winner.name])
    canvas.explain_others(len(task.winners) - len(style))
    caption = (
        f"How the ranking on {task.display.title(task.curve_key)} changes with the budget. Passes and "
        "seconds are read off the winners' curves, which were tuned for the whole budget. Close ranks may "
        "swap by chance."
    )
    yield canvas.picture("ranking_by_budget", caption, task.unfinished)


def overall(comparison: Comparison) -> Iterator[Picture]:
    tasks = comparison.tasks
    standings, unfinished = comparison.standings, "".join(task.unfinished for task in tasks)
    winners = {each.name: each for task in tasks for each in task.winners}
    if len(standings) < 2:
        return
    style, places = styles(list(winners.values())), [each for task in tasks for each in task.standings]
    canvas, axes = _ladder(standings, any(task.is_tested for task in tasks))
    for row, each in enumerate(standings):
        if each.value is not None:
            own = [place.rank for place in places if place.name == each.name]
            axes.plot(own, [row] * len(own), **_TICK)
            axes.plot(each.bounds, [row, row], color=style[each.name]["color"])
            axes.plot(each.value, row, **dict[str, Any](style[each.name], markersize=5))
    canvas.explain("rank on one task", _TICK)
    axes.set(xlabel=f"mean rank over {len(tasks)} tasks", xlim=(0.6, len(standings) + 0.4))
    whole_ticks(axes.xaxis)
    caption = (
        "Each method's mean rank, on a bar that spans the mean ranks which the tests leave possible. "
        "Those in shaded rows cannot be told apart from the first."
    )
    yield canvas.picture("ranking", caption, unfinished)

    named = standings if len(standings) <= MOST_FEATURED else standings[:LEADERS]
    profiles = {
        "score": (score_ratios, "a method's score is within a factor τ of the best"),
        "cost": (
            cost_ratios,
            "a method reaches the median method's last criterion within τ times the least oracle cost that "
            "any needs",
        ),
    }
    for name, (ratios_of, meaning) in profiles.items():
        ratios = {task.name: found for task in tasks if (found := ratios_of(task))}
        if ratios:
            canvas = _profile(
                list(ratios.values()), standings, {each.name: style[each.name] for each in named}
            )
            canvas.panels[0].set_xlabel(f"τ, a factor on the best {name}")
            caption = (
                f"A performance profile: the share of tasks on which {meaning}. Higher is better, and lines "
                "are set a hair apart so that each can be seen."
            )
            if absent := [task.name for task in tasks if task.name not in ratios]:
                caption += f" There is no such factor on {', '.join(absent)}."
            yield canvas.picture(f"profile_{name}", caption, unfinished)


def _profile(
    ratios: Sequence[dict[str, float]], standings: Sequence[Standing], style: dict[str, Any]
) -> Canvas:
    canvas = Canvas(height=2.2)
    axes = canvas.panels[0]
    end = max(1.1, *(ratio**1.1 for task in ratios for ratio in task.values() if ratio <= _WIDEST_FACTOR))
    for place, each in enumerate(standings):
        own = np.array([task.get(each.name, math.inf) for task in ratios])
        steps = [1.0, *sorted(own[own <= end]), end]
        hair = (len(style) - 1) / 2 - min(place, len(style))
        shares = [100 * (own <= step).mean() + 0.8 * hair for step in steps]
        axes.step(steps, shares, where="post", **style.get(each.name, OTHERS))
        if each.name in style:
            canvas.explain(each.title, style[each.name])
    canvas.explain_others(len(standings) - len(style))
    axes.set(xscale="log", ylabel="tasks (%)", yticks=range(0, 101, 25))
    return canvas


def _ladder(standings: Sequence[Standing], shaded: bool) -> tuple[Canvas, Axes]:
    """A row for each method, with those that are level with the first `shaded`."""
    canvas = Canvas(height=0.6 + 0.17 * max(len(standings), 4))
    axes = canvas.panels[0]
    axes.set_yticks(range(len(standings)), [label(each.title) for each in standings])
    axes.set_ylim(len(standings) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    for row, each in enumerate(standings):
        if each.value is None:
            axes.text(0.02, row, "no result", transform=axes.get_yaxis_transform(), va="center", fontsize=7)
        elif shaded and (row == 0 or each.name in standings[0].tied_with):
            axes.axhspan(row - 0.5, row + 0.5, color=_TIED, linewidth=0, zorder=0)
    return canvas, axes
