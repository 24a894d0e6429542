import numpy as np
import pytest

from bisweep.orchestrator.report.figures.scales import without_spikes


@pytest.mark.parametrize(
    ("peak", "log", "cropped"),
    [(6.0, False, True), (1.1, False, False), (6.0, True, False), (6e3, True, True)],
)
def test_only_a_spike_that_flattens_the_rest_runs_off_the_top(peak, log, cropped):
    limits = without_spikes([np.array([0.87, peak, 0.74, np.nan]), np.array([0.7])], log, False)
    assert bool(limits) == cropped
    assert not cropped or (limits[0] < 0.7 and 0.87 < limits[1] < peak)


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_a_dip_is_cropped_only_where_it_is_for_the_worse(higher_is_better):
    limits = without_spikes([np.array([87.0, 30, 95])], False, higher_is_better)
    assert bool(limits and 30 < limits[0] < 87) == higher_is_better
