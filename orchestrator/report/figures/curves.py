"""The winners' curves: the comparison, the v-frozen controls, an ablation's panels, and what methods log."""

import statistics
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.statistics import estimate
from bisweep.orchestrator.report.figures.canvas import Canvas, heading, label
from bisweep.orchestrator.report.figures.lines import BANDS, draw, draw_field, drawable, explain
from bisweep.orchestrator.report.figures.scales import crop_spikes, log_floor, widen
from bisweep.orchestrator.report.figures.styles import control_style, styles
from bisweep.orchestrator.report.items import Picture
from bisweep.orchestrator.report.stems import file_stem
from bisweep.tasks.display import COMMON_SCORES, SPENT, bare

_MOST_LOGGED = 12


def overview(task: TaskComparison) -> Iterator[Picture]:
    for number, key in enumerate(_keys(task)):
        for against in SPENT:
            canvas = Canvas(height=2.2)
            if not draw_field(task, canvas, canvas.panels[0], key, against):
                continue
            caption = f"The winners' {task.display.title(key)}. {BANDS}"
            if _draw_controls(task, canvas, key):
                caption += " Dashed grey lines are the controls' final values."
            if crop_spikes(canvas.panels[0], task.higher_is_better(key)):
                caption += " Spikes run off the panel."
            if against == "seconds":
                caption += " Each winner ran in a pack of its own; scoring is not counted."
            stem = f"curves_{file_stem(task, bare(key))}_{against}" if number else f"curves_{against}"
            yield canvas.picture(stem, caption, task.unfinished)


def frozen_v(task: TaskComparison) -> Iterator[Picture]:
    key = task.spec.criterion.own
    lines = drawable(task.featured, key, "steps")
    able = [
        (line, frozen) for line in lines if (frozen := task.frozen.get(line[0].name)) and frozen.records(key)
    ]
    if not able:
        return
    canvas = Canvas(len(able), height=1.7, sharey=True)
    frozen_style = {"color": "#222222", "linestyle": (0, (1, 1))}
    heights = (
        y for (winner, _), frozen in able for each in (winner, frozen) for y in each.band(key, "steps")[1]
    )
    floor = log_floor(task.display.score(key), heights)
    for axes, ((winner, style), frozen) in zip(canvas.panels, able, strict=True):
        draw(task, axes, [(winner, style), (frozen, frozen_style)], key, "steps", floor=floor)
        heading(axes, winner.label)
        if not axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel("")
    canvas.explain("the same settings, v frozen", frozen_style)
    caption = f"Each winner beside its v-frozen control. The gap is what learning v gains. {BANDS}"
    yield canvas.picture("frozen_v", caption, task.unfinished)


def logged(task: TaskComparison) -> Iterator[Picture]:
    """A method logs figures about its last step, so they are those that a curve lacks at its start."""
    style = styles(task.featured)
    for winner in (each for each in task.featured if each.curves):
        (step, first), (_, last) = winner.curves[0][0], winner.curves[0][-1]
        known = {*(first if step == 0 else ()), *SPENT, *task.display.scores, *COMMON_SCORES}
        if keys := [key for key in last if key not in known and key == bare(key)][:_MOST_LOGGED]:
            canvas = Canvas(len(keys), height=1.7)
            for axes, key in zip(canvas.panels, keys, strict=True):
                draw(task, axes, [(winner, style[winner.name])], key, "steps")
            canvas.explain(winner.label, style[winner.name])
            caption = f"What {winner.title} logs about its own steps. {BANDS}"
            yield canvas.picture(f"logged_{file_stem(task, winner.name)}", caption, task.unfinished)


def ablations(task: TaskComparison) -> Iterator[Picture]:
    """For each method of a `--by` sweep: its curves at each value, and where each ends on test."""
    for sweep, method in dict.fromkeys((each.sweep, each.method) for each in task.winners):
        by, kin = (
            sweep.spec.by,
            [each for each in task.winners if (each.sweep, each.method) == (sweep, method)],
        )
        panels = {x: lines for x in ("steps", "seconds") if (lines := drawable(kin, task.curve_key, x))}
        if not by or len(kin) < 2 or not panels:
            continue
        scores = task.test_keys[:1]
        canvas = Canvas(len(panels) + len(scores))
        for axes, (against, lines) in zip(canvas.panels, panels.items(), strict=False):
            draw(task, axes, lines, task.curve_key, against)
        for key in scores:
            _draw_ends(task, canvas.panels[-1], kin, key, by)
        explain(canvas, kin, panels["steps"])
        title = kin[0].title.rpartition("[")[0]
        caption = f"{title} at each {by}, with its other settings tuned for each. {BANDS}"
        stem = file_stem(task, method + kin[0].name.removeprefix(kin[0].group))
        yield canvas.picture(f"ablation_{stem}", caption, task.unfinished)


def _draw_ends(task: TaskComparison, axes: Axes, kin: Sequence[MethodResult], key: str, by: str) -> None:
    style, means = styles(kin), []
    for place, each in enumerate(kin):
        if values := list(each.by_seed(key).values()):
            found = estimate(values)
            axes.errorbar(place, found.mean, found.se, capsize=2, **style[each.name])
            means.append(found.mean)
    ticks = [
        label(each.group.removeprefix(f"{each.method}[").removeprefix(f"{by}=").removesuffix("]"))
        for each in kin
    ]
    axes.set_xticks(range(len(kin)), ticks, rotation=30 if sum(map(len, ticks)) > 24 else 0)
    axes.set(xlim=(-0.5, len(kin) - 0.5), xlabel=label(by), ylabel=label(task.display.title(key)))
    if log_floor(task.display.score(key), means) and min(means) > 0:
        axes.set_yscale("log")
    widen(axes)


def _draw_controls(task: TaskComparison, canvas: Canvas, key: str) -> bool:
    levels = [(each, values) for each in task.controls if (values := each.by_seed(key).values())]
    for index, (control, values) in enumerate(levels):
        canvas.panels[0].axhline(statistics.fmean(values), zorder=1, **control_style(index))
        canvas.explain(control.title, control_style(index))
    canvas.panels[0].autoscale(axis="y")
    return bool(levels)


def _keys(task: TaskComparison) -> list[str]:
    """The criterion, and one more score on validation 2: that of the ranking, or else the first declared."""
    names = (bare(task.own_measure or task.measure), *task.display.scores, *COMMON_SCORES)
    others = (key for name in names if (key := f"val2_{name}") != task.curve_key)
    return [task.curve_key, *[key for key in others if any(each.records(key) for each in task.winners)][:1]]
