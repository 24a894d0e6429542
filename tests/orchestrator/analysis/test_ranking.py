"""The test over repeated searches."""

import math
import statistics

import numpy as np
import pytest
from scipy import stats

from bisweep.orchestrator.analysis.ranking import rank
from bisweep.orchestrator.model.spec import ADAPTIVE_LOOKS, Look

FOUR = [Look(4, 0.05)]


def drawn(seed, gaps, deviations=0.1, searches=16):
    """Losses with a part that all methods share in a search, and a part of their own."""
    generator = np.random.default_rng(seed)
    logs = generator.normal(gaps, deviations, (searches, len(gaps))) + generator.normal(0, 0.3, (searches, 1))
    return {f"m{index}": column.tolist() for index, column in enumerate(np.exp(logs).T)}


def test_for_two_methods_it_is_the_paired_t_test_on_logarithms():
    scores = drawn(0, [0, 0.4], searches=4)
    gap, margin = rank(scores, FOUR).table.loc["m1", ["gap", "margin"]]
    expected = stats.ttest_rel(np.log(scores["m1"]), np.log(scores["m0"])).confidence_interval()
    assert (gap - margin, gap + margin) == pytest.approx(tuple(expected), rel=1e-4)


def test_an_accuracy_is_taken_as_it_is():
    ranking = rank({"a": [0.7, 0.81, 0.6, 0.72], "b": [0.9, 0.99, 0.81, 0.9]}, FOUR, maximise=True)
    assert not ranking.is_logarithmic and ranking.in_doubt() == ["b"]
    assert ranking.table.loc["a", "gap"] == pytest.approx(0.1925)


@pytest.mark.parametrize("deviations", [[0.1] * 2, [0.05, 0.05, 0.1, 0.2, 0.4]], ids=["equal", "unequal"])
def test_equal_methods_are_seldom_told_apart(deviations):
    scores = (drawn(seed, [0] * len(deviations), deviations) for seed in range(100))
    assert (
        statistics.fmean(len(rank(own, ADAPTIVE_LOOKS).in_doubt()) < len(deviations) for own in scores)
        <= 0.07
    )


def test_a_wide_gap_is_found_at_the_first_look_and_a_narrow_one_later():
    scores = drawn(0, [0, 0.15, 1.0])
    first = {name: own[:4] for name, own in scores.items()}
    assert sorted(rank(first, ADAPTIVE_LOOKS).in_doubt()) == ["m0", "m1"]
    ranking = rank(scores | {"m2": first["m2"]}, ADAPTIVE_LOOKS)
    assert ranking.in_doubt() == ["m0"] and list(ranking.table["searches"]) == [16, 16, 4]
    assert ranking.resolution() < 0.15


@pytest.mark.parametrize("seed", range(10))
def test_no_method_is_behind_while_a_worse_one_is_tied_and_intervals_agree(seed):
    table = rank(drawn(seed, [0, 0.1, 0.3, 0.4, 0.5, 2], [0.02, 0.02, 0.02, 0.6, 0.02, 0.1], 4), FOUR).table
    assert table["gap"].is_monotonic_increasing and table["ahead_of"].is_monotonic_decreasing
    is_behind = np.arange(len(table)) >= len(table) - table["ahead_of"].iloc[0]
    assert list(table["gap"] > table["margin"]) == list(is_behind)


def test_a_score_that_is_not_finite_outweighs_any_other():
    table = rank({"lucky": [0.001, math.nan, 0.001, 0.001], "steady": [1, 1.1, 0.9, 1]}, FOUR).table
    assert list(table.index) == ["steady", "lucky"] and math.isnan(table.loc["lucky", "gap"])


def test_one_methods_lost_search_leaves_the_test_of_the_others_as_sharp():
    others = {"best": [1, 1.1, 0.9, 1], "twice": [2.1, 2.1, 1.9, 2]}
    ranking = rank(others | {"lost": [0.5, math.nan, 0.5, 0.5]}, FOUR)
    assert list(ranking.table.index) == ["best", "twice", "lost"] and ranking.in_doubt() == ["best"]
    assert ranking.resolution() == rank(others, FOUR).resolution()


def test_scores_below_the_floor_are_equal_and_exact_ones_need_no_more_searches():
    assert len(rank({"a": [1e-30] * 4, "b": [1e-20] * 4}, FOUR, floor=1e-12).in_doubt()) == 2
    assert rank({"a": [0.5] * 4, "b": [0.51] * 4}, ADAPTIVE_LOOKS).in_doubt() == ["a"]


def test_counts_that_differ_alike_in_a_few_searches_may_be_luck():
    assert len(rank({"a": [0.9, 0.8], "b": [0.8, 0.7]}, [Look(2, 0.05)], maximise=True).in_doubt()) == 2
