import itertools
import math
import statistics

import pytest
from scipy import stats

from bisweep.orchestrator.report.statistics import median_best, paired
from bisweep.orchestrator.report.tables import scores as score_tables
from bisweep.orchestrator.report.tables import search as search_tables

ONE_EACH = {"a": [("finished", 0.5)], "b": [("finished", 0.6)]}
ACCURACY = "test accuracy (%)"


def bold_rows(table):
    return [row[0] for row in table.rows if any(getattr(cell, "bold", False) for cell in row)]


def test_a_paired_interval_is_scipys_over_the_shared_seeds():
    first, second = {0: 0.91, 1: 0.85, 2: 0.95, 3: 0.9}, {0: 0.9, 1: 0.82, 2: 0.93, 7: 0.1}
    found = paired(first, second)
    expected = stats.ttest_rel([0.91, 0.85, 0.95], [0.9, 0.82, 0.93]).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(tuple(expected))
    assert found.seeds == 3


@pytest.mark.parametrize(
    ("a", "b", "bold"),
    [
        pytest.param([0.91, 0.72, 0.83], [0.89, 0.701, 0.809], ["a"], id="clear only when paired"),
        pytest.param([0.89, 0.701, 0.809], [0.91, 0.72, 0.83], ["b"], id="against the validation order"),
        pytest.param([0.93, 0.90, 0.92], [0.90, 0.91, 0.90], [], id="within noise"),
        pytest.param([0.99], [0.1], [], id="one seed"),
        pytest.param([0.9, 0.8], [0.8, 0.7], [], id="no spread"),
        pytest.param([0.91, 0.72, 0.83, None], [0.89, 0.701, 0.809, 0.8], [], id="the leader lost a seed"),
        pytest.param([0.91, 0.72, 0.83], [None, None, None], [], id="nothing to compare with"),
    ],
)
def test_bold_needs_a_lead_beyond_noise(invented, a, b, bold):
    table = score_tables.results(invented(ONE_EACH, {"a": a, "b": b}))
    assert bold_rows(table) == bold
    assert (r"\textbf" in table.latex(), "**" in table.markdown(), "<b>" in table.html()) == (bool(bold),) * 3


def test_results_put_each_frozen_control_under_its_winner_and_count_lost_seeds(invented, records):
    scores = {"a": [0.9, 0.8, None], "b": [0.7] * 3, "plain": [0.5] * 3, "frozen_v:a": [0.6, 0.6, 0.6]}
    findings = invented(ONE_EACH | {"c": [("diverged", None)]}, scores, frozen_loss=1.7)
    table = score_tables.results(findings)
    rows = records(table)
    assert [row["method"] for row in rows] == ["a", "a, v frozen", "b", "c", "plain"]
    assert [float(rows[0][f"{ACCURACY} {part}"]) for part in ("mean", "se")] == pytest.approx([85, 5])
    assert "85.0 ± 5.0 | 2 of 3" in table.markdown()
    assert "no trial finished" in table.markdown()
    assert [row["role"] for row in records(*search_tables.stopped(findings))] == ["final"]

    (frozen,) = records(*score_tables.frozen_v(findings))
    assert float(frozen[f"{ACCURACY} mean"]) == pytest.approx(25)
    assert float(frozen["gain kept (%)"]) == pytest.approx(100 * (2 - 1.7) / (2 - 0.5))


def test_the_reference_for_differences_is_chosen_on_validation(invented, records):
    findings = invented(ONE_EACH, {"a": [0.5, 0.6], "b": [0.9, 0.8]})
    (row,) = records(*score_tables.differences(findings))
    assert (row["method"], row["minus"]) == ("a", "b")
    assert float(row[f"{ACCURACY} mean"]) == pytest.approx(-30)


@pytest.mark.parametrize("maximise", [False, True])
def test_the_median_best_is_that_of_all_subsets(maximise):
    values = [3.0, None, 1.0, None, 4.0, None, 2.0, None, None]
    sign = -1 if maximise else 1
    losses = [math.inf if value is None else sign * value for value in values]
    for size, found in enumerate(median_best(values, maximise), start=1):
        expected = statistics.median_low(min(subset) for subset in itertools.combinations(losses, size))
        assert found == (None if expected == math.inf else sign * expected)


def test_a_pruned_trials_last_value_is_never_taken_for_a_result(invented, records):
    ends = [("pruned", 0.001), ("finished", 0.5), ("diverged", 0.002), ("failed", 0.003), ("pruned", 0.004)]
    findings = invented({"a": ends, "b": [("finished", 0.6)] * 2})
    trials = records(search_tables.trials(findings))[0]
    assert [trials[name] for name in ("trials", *search_tables.STATUSES)] == ["5", "1", "2", "1", "1"]
    best = [row["best validation 2 loss"] for row in records(*search_tables.sensitivity(findings))]
    assert best[:5] == ["", "0.5", "", "", ""]
    a, b = records(*search_tables.ranking(findings))
    assert (a["n = 2 value"], b["n = 2 value"], b["n = 2 rank"]) == ("", "0.6", "")
    assert (a["n = 5 value"], a["n = 5 rank"], b["n = 5 rank"]) == ("0.5", "1", "2")


@pytest.mark.parametrize(("search", "ranks"), [("grid", ["2", "1", "1"]), ("tpe", ["2", "2", "1"])])
def test_the_ranking_changes_with_the_budget_and_tpe_keeps_its_order(invented, records, search, ranks):
    sensitive = [("finished", loss) for loss in (0.9, 0.8, 0.1)]
    findings = invented({"a": sensitive, "b": [("finished", 0.5)] * 3}, search=search)
    row = records(*search_tables.ranking(findings))[0]
    assert [row[f"n = {n} rank"] for n in (1, 2, 3)] == ranks
