import pytest
from matplotlib.figure import Figure

from bisweep.orchestrator.report.figures.scales import crop_spikes


@pytest.mark.parametrize(
    ("peak", "scale", "cropped"),
    [(6.0, "linear", True), (1.1, "linear", False), (6.0, "log", False), (6e3, "log", True)],
)
def test_only_a_spike_that_flattens_the_rest_runs_off_the_top(peak, scale, cropped):
    axes = Figure().subplots()
    axes.set_yscale(scale)
    axes.plot([0.87, peak, 0.74, float("nan")])
    axes.axhline(0.7)
    assert crop_spikes(axes) == cropped
    low, high = axes.get_ylim()
    assert low < 0.7 and high > 0.87
    assert (high < peak) == cropped


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_a_dip_is_cropped_only_where_it_is_for_the_worse(higher_is_better):
    axes = Figure().subplots()
    axes.plot([87, 30, 95])
    assert crop_spikes(axes, higher_is_better) == higher_is_better
    assert (30 < axes.get_ylim()[0] < 87) == higher_is_better
