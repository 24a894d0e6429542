import math
import re
from contextlib import closing

import pytest

from bisweep.orchestrator.analysis.budgets import ranks_by_budget
from bisweep.orchestrator.analysis.comparison import Comparison, TaskComparison
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.verdict import verdict
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.report.figures.rankings import by_setting
from bisweep.orchestrator.report.tables import differences, rankings
from bisweep.orchestrator.report.tables import scores as score_tables
from bisweep.orchestrator.report.tables import search as search_tables
from bisweep.orchestrator.search.selection import CONFIRMING_SEEDS
from bisweep.orchestrator.store.ledger import Ledger

ONE_EACH = {"a": [("finished", 0.5)], "b": [("finished", 0.6)]}
ACCURACY = "test accuracy (%)"


def bold_rows(table):
    return [row[0].key for row in table.rows if any(getattr(cell, "bold", False) for cell in row)]


@pytest.mark.parametrize(
    ("a", "b", "bold"),
    [
        pytest.param([0.89, 0.701, 0.809], [0.91, 0.72, 0.83], ["a"], id="clear only when paired"),
        pytest.param([0.91, 0.72, 0.83], [0.89, 0.701, 0.809], ["b"], id="the second"),
        pytest.param([0.93, 0.90, 0.92], [0.90, 0.91, 0.90], [], id="within noise"),
        pytest.param([0.1], [0.99], [], id="one search"),
        pytest.param([0.1, 0.1, 0.1, math.inf], [0.89, 0.701, 0.809, 0.8], [], id="the leader lost a search"),
        pytest.param([0.91, 0.72, 0.83], [None, None, None], [], id="nothing to compare with"),
    ],
)
def test_bold_needs_a_lead_beyond_noise(repeated, a, b, bold):
    (table,) = score_tables.results(repeated({"a": a, "b": b}))
    assert bold_rows(table) == bold
    assert (b"textbf" in table.files()["tables/results.tex"], "**" in table.markdown()) == (bool(bold),) * 2


def test_each_table_of_a_comparison_has_both_scores(repeated, records):
    task = repeated(
        {"a": [0.2, 0.3, 0.25], "b": [0.4, 0.7, 0.5]}, own={"b": 0.1}, controls={"plain": [0.6] * 3}
    )
    for table in (*score_tables.results(task), *score_tables.recommended(task), *rankings.ranking(task)):
        assert float(records(table)[1]["test loss mean"]) == pytest.approx(0.1)
        assert float(records(table)[1]["test retrained loss mean"]) >= 0.4
    assert float(
        records(next(differences.differences(task)))[0]["test retrained loss mean"]
    ) == pytest.approx(-0.35)


def test_results_put_each_frozen_control_under_its_winner_and_count_lost_seeds(invented, records):
    scores = {"a": [0.9, 0.8, None], "b": [0.7] * 3, "plain": [0.5] * 3, "frozen_v:a": [0.6, 0.6, 0.6]}
    task = invented(ONE_EACH | {"c": [("diverged", None)]}, scores, frozen_loss=1.7)
    (table,) = score_tables.results(task)
    rows = records(table)
    assert [row["method"] for row in rows] == ["b", "a", "a, v frozen", "c", "plain"]  # a lost a seed
    assert [float(rows[1][f"{ACCURACY} {part}"]) for part in ("mean", "se")] == pytest.approx([85, 5])
    assert "| a | 85.0 ± 5.0 | 2 of 3" in table.markdown()
    assert "no trial finished" in table.markdown()
    assert [row["role"] for row in records(*search_tables.stopped(task))] == ["final"]

    (frozen,) = records(*differences.frozen_v(task))
    assert float(frozen[f"{ACCURACY} mean"]) == pytest.approx(25)
    assert float(frozen["gain kept (%)"]) == pytest.approx(100 * (2 - 1.7) / (2 - 0.5))


def test_the_reference_for_differences_is_chosen_on_validation(invented, records):
    task = invented(ONE_EACH, {"a": [0.5, 0.6], "b": [0.9, 0.8]})
    (row,) = records(*differences.differences(task))
    assert (row["method"], row["minus"]) == ("a", "b")
    assert float(row[f"{ACCURACY} mean"]) == pytest.approx(-30)


def test_a_pruned_trials_last_value_is_never_taken_for_a_result(invented, records):
    ends = [("pruned", 0.001), ("finished", 0.5), ("diverged", 0.002), ("failed", 0.003), ("pruned", 0.004)]
    task = invented({"a": ends, "b": [("finished", 0.6)] * 2})
    trials = records(search_tables.trials(task))[0]
    assert [trials[name] for name in ("trials", *search_tables.STATUSES)] == ["5", "1", "2", "1", "1"]
    best = [row["best validation 2 loss"] for row in records(*search_tables.sensitivity(task))]
    assert best[:5] == ["", "0.5", "", "", ""]
    a, b = records(search_tables.ranks(task, ranks_by_budget(task)[0]))
    assert (a["n = 2 value"], b["n = 2 value"], b["n = 2 rank"]) == ("", "0.6", "")
    assert (a["n = 5 value"], a["n = 5 rank"], b["n = 5 rank"]) == ("0.5", "1", "2")


@pytest.mark.parametrize(("search", "ranks"), [("grid", ["2", "1", "1"]), ("tpe", ["2", "2", "1"])])
def test_the_ranking_changes_with_the_budget_and_tpe_keeps_its_order(invented, records, search, ranks):
    sensitive = [("finished", loss) for loss in (0.9, 0.8, 0.1)]
    task = invented({"a": sensitive, "b": [("finished", 0.5)] * 3}, search=search)
    row = records(search_tables.ranks(task, ranks_by_budget(task)[0]))[0]
    assert [row[f"n = {n} rank"] for n in (1, 2, 3)] == ranks


def test_the_ranking_at_fewer_passes_and_seconds_is_read_off_the_curves(invented):
    _, passes, seconds = ranks_by_budget(
        invented({"a": [("finished", 0.9)] * 2, "b": ONE_EACH["b"]}, {"a": [1], "b": [1]})
    )
    assert (passes.budgets, seconds.budgets) == ([20], [1])
    assert [*passes.values.values()] == [*seconds.values.values()] == [[0.9], [0.6]]
    assert [*passes.ranks.values()] == [[2], [1]]


def test_an_earlier_winner_is_shown_and_the_verdict_counts_the_openings_of_test(invented, records):
    folder = invented({"a": [("finished", 0.9), ("finished", 0.5)]}, {"a": [0.8]}).sweeps[0].folder
    with closing(Ledger(folder)) as ledger:
        ledger.save([Run("final", "a", "a", {"rate": 1}, status="finished", test={"accuracy": 0.95})])
    task = TaskComparison([Results(folder)])
    (row,) = records(*score_tables.earlier_winners(task))
    assert (row["settings"], row[f"{ACCURACY} mean"]) == ("rate = 1", "95.0")
    assert "Test was opened 2 times for a" in verdict(Comparison(task.sweeps)).text


def test_the_verdicts_score_and_its_counterpart_come_first_and_intervals_are_ranges(repeated):
    task = repeated(
        {"b": [0.4, 0.7, 0.5], "a": [0.2, 0.3, 0.25]}, own={"b": 0.1}, controls={"plain": [0.6] * 3}
    )
    (results,), (ranking,) = score_tables.results(task), rankings.ranking(task)
    assert [cell.text for cell in results.shown[0][:3]] == ["method", "test retrained loss", "test loss"]
    assert [row[0].text for row in results.shown[1:]] == ["a", "b", "plain"]
    assert results.shown[2][2].text == "0.1000"  # with no "± 0"
    for table in (ranking, next(differences.differences(task))):
        assert re.search(r"\d \(\S+ to \S+\)", table.markdown())


def test_time_and_memory_have_their_errors_and_old_runs_no_memory(invented, records):
    task = invented({}, {"a": [0.9, 0.8]})
    assert "memory" not in next(score_tables.time_and_memory(task)).markdown()
    for run, amount in zip(task.winners[0].runs, (1, 3), strict=True):
        run.metrics["seconds"], run.peak_memory = amount, 10 * amount * 2**20
    assert (
        "| a | 2.0 ± 1.0 | 20 ± 10 | 10 | 20.00 | 2 |" in next(score_tables.time_and_memory(task)).markdown()
    )


def test_a_confirmed_winner_is_set_beside_the_best_trial_and_its_runs_are_paid_for(invented, records):
    folder = invented({"a": [("finished", 0.5), ("finished", 0.6)]}, auto=True).sweeps[0].folder
    with closing(Ledger(folder)) as ledger:
        lucky, steady = ledger.runs()
        ledger.flag("winner", [steady], [lucky, steady])
        for trial, loss in ((lucky, 0.9), (steady, 0.2)):
            metrics = {"val2_loss": loss, "oracle_cost": 20.0}
            ledger.save([trial.again("confirm", CONFIRMING_SEEDS[0], status="finished", metrics=metrics)])
    task = TaskComparison([Results(folder)])
    (row,) = records(*search_tables.settings(task))
    found = [float(row[name]) for name in ("validation 2 loss", "confirmed mean", "best single trial")]
    assert found == pytest.approx([0.6, 0.4, 0.5])
    (row,) = records(search_tables.trials(task))
    assert (row["confirming runs"], row["oracle cost"]) == ("2", "80.0")


def test_one_table_has_every_setting_of_a_task_with_its_errors_and_its_verdict(repeated, records, unrendered):
    losses = {
        0.6: {"a": [0.3, 0.4, 0.5], "b": [0.9, 1.21, 1.49]},
        0.2: {"a": [0.2, 0.3, 0.2], "b": [0.3, 0.1, 0.2]},
    }
    tasks = [
        repeated(own, {"b": 0.1}, folder=str(noise), task_settings={"noise": noise})
        for noise, own in losses.items()
    ]
    comparison = Comparison([task.sweeps[0] for task in tasks])
    table = rankings.side_by_side(comparison)
    assert table.markdown().splitlines()[2:7] == [
        "| a | **0.391 ± 0.058** | 0.229 ± 0.031 |",
        "| b | † 1.18 ± 0.17 | 0.182 ± 0.058 |",
        "| verdict | a is best | b, not told apart from a |",
        "| a, own θ | 0.391 ± 0.058 | 0.229 ± 0.031 |",
        "| b, own θ | 0.1000 | 0.1000 |",
    ]
    assert [records(table)[1][f"noise={noise} clearly behind"] for noise in losses] == ["1", "0"]
    (chart,) = by_setting(comparison)
    line = chart.plots[0]["series"][0]
    assert (line["xs"], line["y"]) == ({"noise": [0.2, 0.6]}, pytest.approx([0.229, 0.391], abs=1e-3))
