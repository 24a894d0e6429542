import itertools
import math
import statistics

import numpy as np
import pytest
from scipy import stats

from bisweep.orchestrator.analysis.statistics import Difference, median_best, paired, with_holm


def test_a_paired_interval_and_p_are_scipys_over_the_shared_seeds():
    found = paired({0: 0.91, 1: 0.85, 2: 0.95, 3: 0.9}, {0: 0.9, 1: 0.82, 2: 0.93, 7: 0.1})
    expected = stats.ttest_rel([0.91, 0.85, 0.95], [0.9, 0.82, 0.93])
    interval = (found.mean - found.margin, found.mean + found.margin)
    assert interval == pytest.approx(tuple(expected.confidence_interval()))
    assert (found.p, found.seeds) == (pytest.approx(expected.pvalue), 3)


def test_a_score_with_a_floor_is_tested_on_its_logarithm():
    small, large = [1e-9, 0.0, 3e-10], [0.1, 0.004, 0.9]
    found = paired(dict(enumerate(small)), dict(enumerate(large)), floor=1e-11)
    assert found.p == pytest.approx(stats.ttest_rel(np.log([1e-9, 1e-11, 3e-10]), np.log(large)).pvalue)
    assert paired({0: 1e-14, 1: 1e-13}, {0: 1e-12, 1: 3e-12}, floor=1e-11).p == 1


def test_the_same_difference_on_every_seed_is_a_sign_test_unless_seeds_do_not_matter():
    first, second = {0: 0.9, 1: 0.8, 2: 0.7}, {0: 0.8, 1: 0.7, 2: 0.6}
    assert paired(first, second).p == stats.binomtest(3, 3).pvalue
    assert paired(first, second, exact=True).p == 0
    assert paired(first, first, exact=True).p == paired({0: 0.9}, {0: 0.1}).p == 1


@pytest.mark.parametrize(
    ("chances", "clear"),
    [
        ([0.01, 0.04, 0.03, 0.005], {0, 3}),  # adjusted: 0.03, 0.06, 0.06 and 0.02
        ([0.016, 0.024, 0.049], {0, 1, 2}),  # Bonferroni would keep only the first
        ([0.02, 0.021, 0.022], set()),
    ],
)
def test_holms_correction(chances, clear):
    found = with_holm({key: Difference(1.0, 3, 0.1, p, 1.0) for key, p in enumerate(chances)})
    assert {key for key, difference in found.items() if difference.significant} == clear


@pytest.mark.parametrize("maximise", [False, True])
def test_the_median_best_is_that_of_all_subsets(maximise):
    values = [3.0, None, 1.0, None, 4.0, None, 2.0, None, None]
    sign = -1 if maximise else 1
    losses = [math.inf if value is None else sign * value for value in values]
    for size, found in enumerate(median_best(values, maximise), start=1):
        expected = statistics.median_low(min(subset) for subset in itertools.combinations(losses, size))
        assert found == (None if expected == math.inf else sign * expected)
