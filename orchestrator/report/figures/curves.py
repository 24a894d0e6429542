"""The winners' curves: the comparison, the v-frozen controls, an ablation's panels, and what methods log."""

import statistics
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from bisweep.orchestrator.record.results import mean_and_error
from bisweep.orchestrator.report.contender import Contender
from bisweep.orchestrator.report.data import Contest
from bisweep.orchestrator.report.exhibits import Picture
from bisweep.orchestrator.report.figures.canvas import Canvas, heading, label
from bisweep.orchestrator.report.figures.lines import BANDS, draw, draw_field, drawable, explain
from bisweep.orchestrator.report.figures.looks import control_look, looks
from bisweep.orchestrator.report.figures.scales import crop_spikes, log_floor, widen
from bisweep.orchestrator.report.ranking import featured
from bisweep.tasks.display import COMMON_SCORES, SPENT, bare

_MOST_LOGGED = 12


def overview(task: Contest) -> Iterator[Picture]:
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
            stem = f"curves_{task.stem(bare(key))}_{against}" if number else f"curves_{against}"
            yield canvas.picture(stem, caption, task.unfinished)


def frozen_v(task: Contest) -> Iterator[Picture]:
    key = task.criterion
    lines = drawable(featured(task), key, "steps")
    able = [
        (line, frozen) for line in lines if (frozen := task.frozen.get(line[0].name)) and frozen.records(key)
    ]
    if not able:
        return
    canvas = Canvas(len(able), height=1.7, sharey=True)
    frozen_look = {"color": "#222222", "linestyle": (0, (1, 1))}
    heights = (
        y for (winner, _), frozen in able for each in (winner, frozen) for y in each.band(key, "steps")[1]
    )
    floor = log_floor(task.display.score(key), heights)
    for axes, ((winner, look), frozen) in zip(canvas.panels, able, strict=True):
        draw(task, axes, [(winner, look), (frozen, frozen_look)], key, "steps", floor=floor)
        heading(axes, winner.label)
        if not axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel("")
    canvas.explain("the same settings, v frozen", frozen_look)
    caption = f"Each winner beside its v-frozen control. The gap is what learning v gains. {BANDS}"
    yield canvas.picture("frozen_v", caption, task.unfinished)


def logged(task: Contest) -> Iterator[Picture]:
    """A method logs figures about its last step, so they are those that a curve lacks at its start."""
    look = looks(featured(task))
    for winner in (each for each in featured(task) if each.curves):
        (step, first), (_, last) = winner.curves[0][0], winner.curves[0][-1]
        known = {*(first if step == 0 else ()), *SPENT, *task.display.scores, *COMMON_SCORES}
        if keys := [key for key in last if key not in known and key == bare(key)][:_MOST_LOGGED]:
            canvas = Canvas(len(keys), height=1.7)
            for axes, key in zip(canvas.panels, keys, strict=True):
                draw(task, axes, [(winner, look[winner.name])], key, "steps")
            canvas.explain(winner.label, look[winner.name])
            caption = f"What {winner.title} logs about its own steps. {BANDS}"
            yield canvas.picture(f"logged_{task.stem(winner.name)}", caption, task.unfinished)


def ablations(task: Contest) -> Iterator[Picture]:
    """For each method of a `--by` sweep: its curves at each value, and where each ends on test."""
    for sweep, method in dict.fromkeys((each.sweep, each.method) for each in task.winners):
        by, kin = (
            sweep.outline.by,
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
        title = kin[0].title.rpartition(f"[{by}=")[0]
        caption = f"{title} at each {by}, with its other settings tuned for each. {BANDS}"
        stem = task.stem(method + kin[0].name.removeprefix(kin[0].group))
        yield canvas.picture(f"ablation_{stem}", caption, task.unfinished)


def _draw_ends(task: Contest, axes: Axes, kin: Sequence[Contender], key: str, by: str) -> None:
    look, means = looks(kin), []
    for place, each in enumerate(kin):
        if values := list(each.by_seed(key).values()):
            found = mean_and_error(values)
            axes.errorbar(place, found["mean"], found["se"], capsize=2, **look[each.name])
            means.append(found["mean"])
    ticks = [label(each.group.removeprefix(f"{each.method}[{by}=").removesuffix("]")) for each in kin]
    axes.set_xticks(range(len(kin)), ticks, rotation=30 if sum(map(len, ticks)) > 24 else 0)
    axes.set(xlim=(-0.5, len(kin) - 0.5), xlabel=label(by), ylabel=label(task.display.title(key)))
    if log_floor(task.display.score(key), means) and min(means) > 0:
        axes.set_yscale("log")
    widen(axes)


def _draw_controls(task: Contest, canvas: Canvas, key: str) -> bool:
    levels = [(each, values) for each in task.controls if (values := each.by_seed(key).values())]
    for index, (control, values) in enumerate(levels):
        canvas.panels[0].axhline(statistics.fmean(values), zorder=1, **control_look(index))
        canvas.explain(control.title, control_look(index))
    canvas.panels[0].autoscale(axis="y")
    return bool(levels)


def _keys(task: Contest) -> list[str]:
    """The criterion, and one more score on validation 2: that of the ranking, or else the first declared."""
    names = (bare(task.measure), *task.display.scores, *COMMON_SCORES)
    others = (key for name in names if (key := f"val2_{name}") != task.curve_key)
    return [task.curve_key, *[key for key in others if any(each.records(key) for each in task.winners)][:1]]
