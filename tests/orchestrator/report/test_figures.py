import io

import numpy as np
import pandas as pd
import pytest

from bisweep.methods import METHODS
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.report.figures import curves
from bisweep.orchestrator.report.figures import search as search_figures
from bisweep.orchestrator.report.figures import views as task_views
from bisweep.orchestrator.report.figures.canvas import Canvas
from bisweep.orchestrator.report.figures.styles import _BUILT_IN, styles
from bisweep.orchestrator.report.items import Picture
from bisweep.orchestrator.report.tables import scores as score_tables
from bisweep.tasks import TASKS
from bisweep.tasks.display import COMMON_VIEWS


@pytest.fixture(autouse=True)
def panels_not_files(monkeypatch):
    """Each picture holds its panels, so that a test can read what was drawn."""
    monkeypatch.setattr(
        Canvas, "picture", lambda canvas, stem, *_: Picture(stem, "", 1, {"panels": canvas.panels})
    )


def drawn(items):
    """The stem and the panels of each picture, those of charts included."""
    pictures = (picture for item in items for picture in getattr(item, "pictures", [item]))
    return [(picture.stem, picture.contents["panels"]) for picture in pictures]


def entries(*methods):
    return [MethodResult(None, "", method, f"{method}{n}", "", None, []) for n, method in enumerate(methods)]


def view(task, name):
    (declared,) = (own for own in (*task.display.views, *COMMON_VIEWS) if own.name == name)
    return drawn(task_views.figures(task, declared))


def heights(axes):
    return {float(y) for line in axes.lines for y in line.get_xydata()[:, 1] if np.isfinite(y)}


def test_a_methods_style_is_its_own_whatever_its_company():
    built_in = [
        name for name, kind in TASKS["continual-pmnist"].methods().items() if "bisweep." in kind.__module__
    ]
    assert set(built_in) <= set(_BUILT_IN)
    assert len(built_in) > len(set(built_in) & set(METHODS)) >= 16
    together = list(styles(entries(*built_in, "mine")).values())
    assert together == [styles(entries(name))[f"{name}0"] for name in (*built_in, "mine")]
    assert len({style["color"] for style in together}) == len(together)


def test_the_values_of_an_ablation_differ_in_dash():
    found = styles(entries(*["bome"] * 4)).values()
    assert len({style["linestyle"] for style in found}) == 4
    assert len({style["marker"] for style in found}) == 1


def test_a_band_is_the_standard_error_at_steps_that_every_seed_reached(invented):
    short = [(0, {"loss": 1.0, "seconds": 0.0}), (2, {"loss": 2.0, "seconds": 1.0})]
    long = [(0, {"loss": 3.0, "seconds": 0.0}), (4, {"loss": 9.0, "seconds": 6.0})]
    (winner,) = invented({}, {"a": [0.9]}).winners
    winner.curves = [long, short]
    found = winner.band("loss", "seconds")
    assert np.allclose(found, [[0, 2], [2, 4], [1, 2]])


def test_curves_have_three_axes_and_the_controls_as_lines(invented):
    task = invented({"a": [("finished", 0.5)]}, {"a": [0.9, 0.8], "plain": [0.5, 0.5]}, frozen_loss=1.25)
    found = dict(drawn(curves.overview(task)))
    assert list(found) == ["curves_steps", "curves_oracle_cost", "curves_seconds"]
    for (axes,), end in zip(found.values(), (10, 20, 1), strict=True):
        assert axes.lines[0].get_xdata()[-1] == end
        assert heights(axes) == {2.0, 0.5, 1.25}
        assert axes.get_xlabel()
        assert axes.get_ylabel() == "validation 2 loss"


def test_a_curves_csv_has_every_point_unrounded(invented):
    task = invented({"a": [("finished", 1 / 3)]}, {"a": [0.9, 0.8], "plain": [0.5, 0.5]}, frozen_loss=1.25)
    (chart,) = curves.overview(task)
    points = pd.read_csv(io.BytesIO(chart.files()["figures/curves_seconds.csv"])).fillna(-1)
    assert points[["series", "steps", "oracle_cost", "seconds", "value"]].values.tolist() == [
        ["a", 0, 0, 0, 2],
        ["a", 10, 20, 1, 1 / 3],
        ["plain", -1, -1, -1, 1.25],
    ]


def test_sensitivity_sets_stopped_trials_above_and_does_not_plot_their_last_values(invented):
    task = invented({"a": [("pruned", 0.1), ("finished", 0.5), ("diverged", 0.2), ("finished", 0.7)]})
    task.sweeps[0].trials[0].rungs = [1.5]
    ((_, (axes,)),) = drawn(search_figures.sensitivity(task))
    above = [line for line in axes.lines if line.get_transform() is axes.get_xaxis_transform()]
    assert [(list(line.get_xdata()), line.get_ydata()[0] > 1) for line in above] == [([0], True), ([2], True)]
    for line in above:
        line.remove()
    assert heights(axes) == {0.5, 0.7, 1.5}


def test_an_ablation_of_the_coreset_draws_each_values_path_and_curves(swept, tmp_path):
    task = swept(tmp_path / "s", "toy-coreset", space="eta", steps=8)
    ((stem, panels),) = drawn(curves.ablations(task))
    assert stem == "ablation_bome"
    assert [tick.get_text() for tick in panels[2].get_xticklabels()] == ["0.1", "0.5", "0.9"]
    assert [len(axes.lines) for axes in panels[:2]] == [3, 3]

    ((_, panels),) = view(task, "coreset_paths")
    for axes, entry in zip(panels, task.winners, strict=True):
        path, last = axes.lines[0].get_xydata(), entry.runs[0].metrics
        assert (*path[0], *path[-1]) == (0, 3, last["theta_0"], last["theta_1"])


def test_the_four_distances_are_against_seconds(swept, tmp_path):
    task = swept(tmp_path / "s", "toy-nonsingleton", methods=["bome"], steps=5, trials=1)
    ((_, panels),) = view(task, "distances")
    last = task.winners[0].runs[0].metrics
    for axes, name in zip(panels, ("f", "g", "theta", "v"), strict=True):
        end = (last["seconds"], last[f"{name}_distance"])
        assert tuple(axes.lines[0].get_xydata()[-1]) == pytest.approx(end)


def test_a_stream_gets_table_2_and_its_matrices(swept, records, needs_data, tmp_path):
    needs_data(TASKS["continual-pmnist"]())
    small = {"tasks": 2, "validation_tasks": 1, "rows": 20, "width": 8, "scoring_rows": 50}
    settings = {f"task.{name}": value for name, value in small.items()}
    methods = ["bome", "er_ring", "offline"]
    task = swept(tmp_path / "s", "continual-pmnist", methods=methods, settings=settings, trials=1, seeds=1)
    ring, offline, bome = records(*score_tables.declared(task))
    assert [row["method"] for row in (ring, offline, bome)] == ["er_ring", "offline", "CTN + bome"]
    assert float(bome["ACC (%) mean"]) == pytest.approx(100 * task.winners[0].runs[0].test["acc"])
    assert offline["NBT (%) mean"] == ""
    ((_, panels),) = view(task, "accuracy_matrices")
    assert [axes.get_title() for axes in panels] == ["BOME", "ER-Ring"]
    assert dict(drawn(curves.overview(task)))["curves_steps"][0].get_ylabel() == "test ACC (%)"


def test_the_hypergradient_norm_is_on_log_axes_against_cost_and_seconds(swept, tmp_path):
    task = swept(tmp_path / "s", "quadratic", methods=["aid_cg", "bvfsm"], steps=30, trials=1, seeds=1)
    ((_, panels),) = view(task, "hypergradient_norm")
    assert [axes.get_xlabel() for axes in panels] == ["oracle cost (passes)", "seconds"]
    assert {scale for axes in panels for scale in (axes.get_xscale(), axes.get_yscale())} == {"log"}
    last = task.in_order[0].runs[0].metrics
    assert panels[0].lines[0].get_xydata()[-1] == pytest.approx(
        [last["oracle_cost"], last["hypergradient_norm"]]
    )
    assert [winner.title for winner in task.winners] == ["AID-CG", "BVFSM (linearised)"]


def test_f_and_g_and_what_a_method_logs_are_drawn(swept, tmp_path):
    task = swept(tmp_path / "s", "toy-coreset", methods=["bome"], steps=5, trials=1, seeds=1)
    ((_, panels),) = view(task, "objectives")
    last = task.winners[0].runs[0].metrics
    assert [axes.lines[0].get_ydata()[-1] for axes in panels] == pytest.approx([last["f"], last["g"]])
    ((stem, panels),) = drawn(curves.logged(task))
    assert stem == "logged_bome"
    for axes in panels:
        assert axes.lines[0].get_ydata()[-1] == pytest.approx(last[axes.get_ylabel()], abs=1e-9)
