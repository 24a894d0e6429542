"""Figures of the ranking: on one task, at smaller budgets, and over several tasks."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bisweep.orchestrator.record.results import mean_and_error
from bisweep.orchestrator.report.budgets import Race, cost_ratios, score_ratios
from bisweep.orchestrator.report.data import Contest
from bisweep.orchestrator.report.exhibits import Picture
from bisweep.orchestrator.report.figures.canvas import Canvas, label
from bisweep.orchestrator.report.figures.lines import SPENT_TITLES
from bisweep.orchestrator.report.figures.looks import OTHERS, control_look, looks
from bisweep.orchestrator.report.figures.scales import log_floor, whole_ticks
from bisweep.orchestrator.report.ranking import (
    LEADERS,
    MOST_FEATURED,
    Standing,
    featured,
    rank_task,
    rank_tasks,
)

_TICK: dict[str, Any] = {"marker": "|", "color": "#777777", "linestyle": "none", "markersize": 6}
_FROZEN: dict[str, Any] = {"marker": "o", "color": "#222222", "linestyle": "none", "fillstyle": "none"}
_TIED = "#FFF1CC"
#: A profile ends about here, so that one huge factor does not hide the others.
_WIDEST_FACTOR = 100


def ranking(task: Contest) -> Iterator[Picture]:
    standings, winners = rank_task(task), {each.name: each for each in task.winners}
    if len(standings) < 2 or standings[0].value is None:
        return
    canvas, axes = _ladder(standings)
    scores = {each: list(task.scores(each).values()) for each in task.winners}
    if task.scored:
        scores |= {each: list(task.scores(each).values()) for each in (*task.frozen.values(), *task.controls)}
    floor = log_floor(task.display.score(task.measure), (score for own in scores.values() for score in own))
    axes.set(xscale="log" if floor else "linear", xlabel=label(task.display.title(task.measure)))
    scores = {each: [max(score, floor or -math.inf) for score in own] for each, own in scores.items() if own}
    look = looks(task.winners)
    for row, standing in enumerate(standings):
        if own := scores.get(winners[standing.name]):
            found = mean_and_error(own)
            if len(set(own)) > 1:
                axes.plot(own, [row] * len(own), **_TICK)
                canvas.explain("one seed", _TICK)
                ends = [max(found["mean"] - found["se"], min(own)), found["mean"] + found["se"]]
                axes.plot(ends, [row, row], color=look[standing.name]["color"])
            axes.plot(found["mean"], row, **dict[str, Any](look[standing.name], markersize=5))
        if (frozen := task.frozen.get(standing.name)) in scores:
            axes.plot(statistics.fmean(scores[frozen]), row, **_FROZEN)
            canvas.explain("v frozen", _FROZEN)
    for index, control in enumerate(each for each in task.controls if each in scores):
        axes.axvline(statistics.fmean(scores[control]), zorder=1, **control_look(index))
        canvas.explain(control.title, control_look(index))
    axes.autoscale(axis="x")
    caption = (
        "The methods, best first: the mean over seeds, with one standard error. Those in shaded rows "
        "cannot be told apart from the first."
    )
    yield canvas.picture("ranking", caption, task.unfinished)


def by_budget(task: Contest, races: Sequence[Race]) -> Iterator[Picture]:
    if not (races := [race for race in races if len(race.budgets) > 1]):
        return
    look, most = looks(featured(task)), max(len(race.ranks) for race in races)
    canvas = Canvas(len(races), height=min(1.2 + 0.1 * most, 3.0), sharey=True)
    for axes, race in zip(canvas.panels, races, strict=True):
        for winner, ranks in race.ranks.items():
            axes.plot(race.budgets, np.array(ranks, dtype=float), **look.get(winner.name, OTHERS))
        axes.update_datalim([(budget, 1) for budget in race.budgets])
        axes.set(xscale="log", xlabel=SPENT_TITLES[race.spent], ylim=(most + 0.4, 0.6))
    canvas.panels[0].set(
        ylabel="rank", yticks=range(1, most + 1) if most <= MOST_FEATURED else [1, *range(5, most + 1, 5)]
    )
    for winner in featured(task):
        canvas.explain(winner.label, look[winner.name])
    canvas.explain_others(len(task.winners) - len(look))
    caption = (
        f"How the ranking on {task.display.title(task.curve_key)} changes with the budget. Passes and "
        "seconds are read off the winners' curves, which were tuned for the whole budget. Close ranks may "
        "swap by chance."
    )
    yield canvas.picture("ranking_by_budget", caption, task.unfinished)


def overall(tasks: Sequence[Contest]) -> Iterator[Picture]:
    standings, unfinished = rank_tasks(tasks), "".join(task.unfinished for task in tasks)
    winners = {each.name: each for task in tasks for each in task.winners}
    if len(standings) < 2:
        return
    look, places = looks(list(winners.values())), [each for task in tasks for each in rank_task(task)]
    canvas, axes = _ladder(standings)
    for row, each in enumerate(standings):
        if each.value is not None:
            own = [place.rank for place in places if place.name == each.name]
            axes.plot(own, [row] * len(own), **_TICK)
            axes.plot(each.bounds, [row, row], color=look[each.name]["color"])
            axes.plot(each.value, row, **dict[str, Any](look[each.name], markersize=5))
    canvas.explain("rank on one task", _TICK)
    axes.set(xlabel=f"mean rank over {len(tasks)} tasks", xlim=(0.6, len(standings) + 0.4))
    whole_ticks(axes.xaxis)
    caption = (
        "Each method's mean rank, on a bar that spans the mean ranks which the seeds leave possible (95%). "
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
                list(ratios.values()), standings, {each.name: look[each.name] for each in named}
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
    ratios: Sequence[dict[str, float]], standings: Sequence[Standing], look: dict[str, Any]
) -> Canvas:
    canvas = Canvas(height=2.2)
    axes = canvas.panels[0]
    end = max(1.1, *(ratio**1.1 for task in ratios for ratio in task.values() if ratio <= _WIDEST_FACTOR))
    for place, each in enumerate(standings):
        own = np.array([task.get(each.name, math.inf) for task in ratios])
        steps = [1.0, *sorted(own[own <= end]), end]
        hair = (len(look) - 1) / 2 - min(place, len(look))
        shares = [100 * (own <= step).mean() + 0.8 * hair for step in steps]
        axes.step(steps, shares, where="post", **look.get(each.name, OTHERS))
        if each.name in look:
            canvas.explain(each.title, look[each.name])
    canvas.explain_others(len(standings) - len(look))
    axes.set(xscale="log", ylabel="tasks (%)", yticks=range(0, 101, 25))
    return canvas


def _ladder(standings: Sequence[Standing]) -> tuple[Canvas, Axes]:
    """A row for each method, with those that are level with the first shaded."""
    canvas = Canvas(height=0.6 + 0.17 * max(len(standings), 4))
    axes = canvas.panels[0]
    axes.set_yticks(range(len(standings)), [label(each.title) for each in standings])
    axes.set_ylim(len(standings) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    for row, each in enumerate(standings):
        if each.value is None:
            axes.text(0.02, row, "no result", transform=axes.get_yaxis_transform(), va="center", fontsize=7)
        elif row == 0 or each.name in standings[0].tied_with:
            axes.axhspan(row - 0.5, row + 0.5, color=_TIED, linewidth=0, zorder=0)
    return canvas, axes
