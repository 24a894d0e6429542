import math

import pytest
from scipy import stats

from bisweep.errors import UsageError
from bisweep.orchestrator.report import judge
from bisweep.orchestrator.report.budgets import cost_ratios, score_ratios
from bisweep.orchestrator.report.ranking import rank_tasks
from bisweep.tasks.display import Display

GOOD, NEARLY, POOR = [0.90, 0.80, 0.85], [0.91, 0.78, 0.84], [0.60, 0.501, 0.552]
DONE = [("finished", 0.5)]


def verdict(*tasks, **keywords):
    return judge([sweep for task in tasks for sweep in task.sweeps], **keywords)


def places(found):
    return [(each["method"], each["rank"], each["tied_with"]) for each in found.ranking]


def test_it_says_who_leads_who_is_level_and_what_it_leaves_out(invented):
    found = verdict(invented({}, {"c": POOR, "b": NEARLY, "a": GOOD}))
    assert places(found) == [("a", 1, ["b"]), ("b", 2, ["a"]), ("c", 3, [])]
    assert found.text.splitlines()[0] == (
        "On t, a is ahead, with mean test accuracy 85.0%. b at 84.3% cannot be told apart from it. "
        "c at 55.1% is clearly behind."
    )
    assert "paired over 3 seeds and corrected" in found.text
    assert "the luck of that search" in found.text


def test_a_lead_that_stands_alone_falls_among_many_comparisons(invented):
    close = [0.88, 0.77, 0.81]
    assert 0.05 / 2 < stats.ttest_rel(GOOD, close).pvalue < 0.05
    task = invented({}, {"a": GOOD, "b": close, "c": [0.7, 0.85, 0.6]})
    assert places(verdict(task))[0] == ("a", 1, ["b", "c"])
    assert places(verdict(task, methods=["a", "b"])) == [("a", 1, []), ("b", 2, [])]


def test_one_seed_proves_nothing(invented):
    found = verdict(invented({}, {"a": [0.9], "b": [0.1]}))
    assert places(found) == [("a", 1, ["b"]), ("b", 2, ["a"])]
    assert "One seed cannot tell a lead from noise" in found.text


def test_methods_that_never_finish_lose_a_seed_or_cannot_run(invented):
    trials = {"never": [("diverged", None)], "fragile": DONE, "steady": DONE}
    scores = {"fragile": [0.99, None, 0.98], "steady": POOR}
    found = verdict(invented(trials, scores, left_out={"saba": "it needs a finite sum."}))
    assert [each[:2] for each in places(found)] == [("steady", 1), ("fragile", 2), ("never", 3)]
    assert found.ranking[-1]["tied_with"] == []
    assert "never never finished a trial, and is ranked last." in found.text
    assert "fragile diverged or crashed on 1 of 3 seeds" in found.text
    assert "Left out: saba (it needs a finite sum)." in found.text


@pytest.mark.parametrize(
    ("frozen", "sentence"),
    [
        (POOR, "Learning v clearly helps a."),
        (NEARLY, "Learning v seems to help a, but that could be noise."),
        ([0.95, 0.8, 0.85], "scores 86.7% instead of 85.0%. v learned nothing useful for a"),
        ([0.8999, 0.7999, 0.84989], "scores 85.0% all the same. v learned nothing useful for a"),
    ],
)
def test_whether_v_learned_anything(invented, frozen, sentence):
    assert sentence in verdict(invented({"a": DONE}, {"a": GOOD, "frozen_v:a": frozen})).text


def test_a_plain_control_that_wins_is_named_but_an_oracle_is_no_rival(invented):
    scores = {"a": POOR, "plain": GOOD, "true_labels": [0.99, 0.98, 0.97]}
    text = verdict(invented({"a": DONE}, scores, display=Display(oracles=["true_labels"]))).text
    assert "A plain control, “plain” (85.0%), beats every method." in text
    assert "“true labels”, which knows what no method can, scores 98.0%" in text
    text = verdict(invented({"a": DONE}, {"a": GOOD, "plain": POOR}, folder="other")).text
    assert "The best plain control, “plain” (55.1%), is behind a." in text


def test_with_test_unopened_the_ranking_is_on_validation_and_says_so(invented):
    found = verdict(invented({"a": [("finished", 0.7)], "b": DONE}))
    assert places(found) == [("b", 1, ["a"]), ("a", 2, ["b"])]
    assert "validation 2 loss 0.500" in found.text
    assert "they flatter" in found.text


def test_the_metric_and_the_methods_can_be_chosen(invented):
    task = invented({"a": [("finished", 0.7)], "b": DONE}, {"a": GOOD, "b": POOR})
    assert verdict(task).ranking[0]["method"] == "a"
    assert verdict(task, metric="val2_loss").ranking[0]["method"] == "b"
    with pytest.raises(UsageError, match="accuracy"):
        verdict(task, metric="acuracy")
    with pytest.raises(UsageError, match="does not declare whether higher seconds"):
        verdict(task, metric="seconds")
    with pytest.raises(UsageError, match="'z'"):
        verdict(task, methods=["z"])


def test_mean_ranks_over_tasks_are_scipys_and_their_bounds_follow_the_clear_leads(invented):
    table = {"t1": (GOOD, NEARLY, POOR), "t2": (NEARLY, GOOD, POOR), "t3": (GOOD, POOR, POOR)}
    tasks = [invented({}, dict(zip("abc", row, strict=True)), task=name) for name, row in table.items()]
    expected = stats.rankdata([[-sum(own) for own in row] for row in table.values()], axis=1).mean(axis=0)
    standings = rank_tasks(tasks)
    assert [each.value for each in standings] == pytest.approx(expected)
    assert standings[0].bounds == pytest.approx((1, 5 / 3))
    assert standings[0].tied_with == ["b"]  # one clear lead in three tasks is not enough
    assert verdict(*tasks).text.startswith("Over 3 tasks, a has the best mean rank, 1.3")


def test_a_task_with_fewer_methods_is_stretched_and_the_verdict_says_who_missed_it(invented):
    whole = invented({}, {"a": GOOD, "b": NEARLY, "c": POOR}, task="t1")
    part = invented({}, {"a": POOR, "c": GOOD}, task="t2")
    assert [each.value for each in rank_tasks([whole, part])] == [2, 2, 2]
    assert "b ran on only some of the tasks, and is ranked on those." in verdict(whole, part).text


def test_folders_of_one_task_are_one_comparison(invented):
    mine, theirs = invented({}, {"a": POOR}, folder="x"), invented({}, {"a": GOOD, "b": NEARLY}, folder="y")
    assert [each["method"] for each in verdict(mine, theirs).ranking] == ["a (y)", "b", "a (x)"]


def test_a_profiles_ratios(invented):
    trials = {"a": DONE, "b": [("finished", 1.9)], "c": [("diverged", None)]}
    task = invented(trials, {"a": [0.9, 0.7], "b": [0.3, 0.5]})
    assert score_ratios(task) == pytest.approx({"a": 1, "b": 2, "c": math.inf})
    task.winners[0].curves[0].insert(1, (2, {"val2_loss": 1.8, "oracle_cost": 4.0}))
    task.winners[0].curves.pop()
    assert cost_ratios(task) == {"a": 1, "b": 5, "c": math.inf}
