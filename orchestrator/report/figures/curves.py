"""The winners' curves: the comparison, the v-frozen controls, an ablation's panels, and what methods log."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.statistics import estimate
from bisweep.orchestrator.model.criterion import retrained_name
from bisweep.orchestrator.report.captions import caption
from bisweep.orchestrator.report.figures.plots import Panel, Plot, Series, XAxis, chart
from bisweep.orchestrator.report.figures.scales import without_spikes
from bisweep.orchestrator.report.figures.styles import FROZEN, POINTS, control_style, styles
from bisweep.orchestrator.report.items import Chart
from bisweep.orchestrator.report.stems import file_stem
from bisweep.tasks.display import COMMON_SCORES, RETRAINED, SPENT, bare

SPENT_TITLES = {"trials": "trials in a search", "oracle_cost": "oracle cost (passes)", "seconds": "seconds"}
_MOST_LOGGED = 12


def curve(result: MethodResult, key: str, style: Mapping[str, Any], minor: bool = False) -> Series:
    """Return the mean of a result's runs. Its label tells of lost seeds, since a figure may travel alone."""
    xs = {against: result.band(key, against)[0] for against in SPENT if result.records(against)}
    (_, mean, error), finished, tried = result.band(key, "steps"), len(result.finished), len(result.runs)
    lost = f" ({finished} of {tried} seeds)" if finished < tried else ""
    return Series(result.name, result.label + lost, style, xs, mean, error, minor)


def plot_of(
    task: TaskComparison, key: str, series: Sequence[Series], heading: str = "", log_x: bool = False
) -> Plot:
    """Plot curves of one score, against all that they record. A search's trials have no seconds."""
    recorded = [against for against in SPENT if any(against in line.xs for line in series)]
    axes = {
        against: XAxis(SPENT_TITLES.get(against, task.display.steps), log_x or None) for against in recorded
    }
    return Plot(task.display.title(key), axes, series, task.display.score(key), heading)


def field(task: TaskComparison, key: str, levels: Sequence[Series] = (), log_x: bool = False) -> Plot:
    """Plot every winner's curve of one score. It has no axes if none of them records that."""
    style = styles(task.winners) | styles(task.featured)
    able = (winner for winner in task.in_order if winner.records(key))
    series = [curve(winner, key, style[winner.name], minor=winner not in task.featured) for winner in able]
    absent = [f"{winner.title}: no result" for winner in task.featured if series and not winner.chosen]
    series += [Series("", note, FROZEN | POINTS, {"steps": []}, []) for note in absent]
    plot = plot_of(task, key, [*series, *levels], log_x=log_x)
    lines = [plot.heights(line)[0] for line in plot.series]
    plot.limits = without_spikes(lines, bool(plot.floor), bool(task.higher_is_better(key)))
    return plot


def overview(task: TaskComparison) -> Iterator[Chart]:
    """Chart the criterion, and one more score on validation 2: the ranking's, or else the first declared."""
    names = (bare(task.measure).removeprefix(RETRAINED), *task.display.scores, *COMMON_SCORES)
    others = (key for name in names if (key := f"val2_{name}") != task.curve_key)
    recorded = [key for key in others if any(winner.records(key) for winner in task.winners)]
    budget = task.spec.budget
    first = "steps" if not budget else "seconds" if budget.is_timed else "oracle_cost"
    for key in (task.curve_key, *recorded[:1]):
        stem = "curves" if key == task.curve_key else f"curves_{file_stem(task, bare(key))}"
        plot = field(task, key, levels := [*_levels(task, key)])
        if figures := {f"{stem}_{against}": [(plot, against)] for against in plot.axes}:
            yield chart(caption("curves", plot.title, levels), task.unfinished, figures, first)


def frozen_v(task: TaskComparison) -> Iterator[Chart]:
    key, style, panels = task.spec.criterion.own, styles(task.featured), []
    for winner in task.featured:
        if (frozen := task.frozen.get(winner.name)) and frozen.records(key) and winner.records(key):
            twin = replace(curve(frozen, key, FROZEN), label="the same settings, v frozen")
            plot = plot_of(task, key, [curve(winner, key, style[winner.name]), twin], winner.label)
            panels.append((plot, "steps"))
    if panels:
        yield chart(caption("frozen_curves"), task.unfinished, {"frozen_v": panels})


def logged(task: TaskComparison) -> Iterator[Chart]:
    """Chart what methods log. That is about their last step, so a curve lacks it at its start."""
    style, figures = styles(task.featured), dict[str, list[Panel]]()
    for winner in (winner for winner in task.featured if winner.curves):
        (step, first), (_, last) = winner.curves[0][0], winner.curves[0][-1]
        known = {*(first if step == 0 else ()), *SPENT, *task.display.scores, *COMMON_SCORES}
        for key in [key for key in last if key not in known and key == bare(key)][:_MOST_LOGGED]:
            plot = plot_of(task, key, [curve(winner, key, style[winner.name])], winner.title)
            figures.setdefault(f"logged_{file_stem(task, winner.name)}", []).append((plot, "steps"))
    if figures:
        yield chart(caption("logged"), task.unfinished, figures)


def ablations(task: TaskComparison) -> Iterator[Chart]:
    """For each method of a `--by` sweep, chart its curves at each value, and where each ends."""
    for sweep, method in dict.fromkeys((winner.sweep, winner.method) for winner in task.winners):
        kin = [winner for winner in task.winners if (winner.sweep, winner.method) == (sweep, method)]
        style, key = styles(kin), task.curve_key
        if not sweep.spec.by or len(kin) < 2 or not any(winner.records(key) for winner in kin):
            continue
        plot = plot_of(task, key, [curve(own, key, style[own.name]) for own in kin if own.records(key)])
        panels = [(plot, against) for against in ("steps", "seconds") if against in plot.axes]
        ends = [
            Series(winner.name, "", style[winner.name] | POINTS, {"by": [place]}, [found.mean], found.se or 0)
            for place, winner in enumerate(kin)
            if (found := task.estimate(winner))
        ]
        values = [", ".join(re.findall(r"=([^,\]]*)", winner.group)) for winner in kin]
        axes = {"by": XAxis(sweep.spec.by.replace(",", ", "), False, values)}
        of_ends = Plot(task.display.title(task.measure), axes, ends, task.display.score(task.measure))
        panels.append((of_ends, "by"))
        stem = file_stem(task, method + kin[0].name.removeprefix(kin[0].group))
        yield chart(caption("ablation", kin[0]), task.unfinished, {f"ablation_{stem}": panels})


def _levels(task: TaskComparison, key: str) -> Iterator[Series]:
    """Yield the controls' final values. Some controls have only a retrained θ."""
    for index, control in enumerate(task.controls):
        if values := control.by_seed(key) or control.by_seed(retrained_name(key)):
            mean, error, _ = estimate(list(values.values()))
            yield Series(control.name, control.title, control_style(index), {}, [mean], error or 0.0)
