import math

import pytest
from scipy import stats

from bisweep.errors import UsageError
from bisweep.orchestrator.analysis.budgets import cost_ratios, score_ratios
from bisweep.orchestrator.analysis.comparison import Comparison
from bisweep.orchestrator.model.evidence import Fingerprint
from bisweep.orchestrator.model.spec import ADAPTIVE_LOOKS
from bisweep.orchestrator.report import judge
from bisweep.tasks.display import Display

GOOD, NEARLY, POOR = [0.90, 0.80, 0.85], [0.91, 0.78, 0.84], [0.60, 0.501, 0.552]
DONE = [("finished", 0.5)]
LOW, LEVEL, HIGH = [0.20, 0.30, 0.25, 0.22], [0.21, 0.29, 0.27, 0.22], [0.41, 0.59, 0.52, 0.43]


def rank_tasks(tasks):
    return Comparison([task.sweeps[0] for task in tasks]).standings


def verdict(*tasks, **keywords):
    return judge([sweep for task in tasks for sweep in task.sweeps], **keywords)


def places(found):
    return [(entry["method"], entry["rank"], entry["tied_with"]) for entry in found.ranking]


def test_it_says_who_is_best_by_what_ratio_and_what_it_could_have_seen(repeated):
    found = verdict(repeated({"c": HIGH, "b": LEVEL, "a": LOW}))
    assert places(found) == [("a", 1, ["b"]), ("b", 2, ["a"]), ("c", 3, [])]
    assert found.text.splitlines()[0] == (
        "On t, a is ahead, with test retrained loss 0.240, but b cannot be told apart from it. c is "
        "clearly behind. "
        "The ratio to a, with its 95% interval, is 1.02 (0.946 to 1.11) for b and 2.01 (1.90 to 2.13) for c. "
        "The smallest difference that could have been seen is 8.2%."
    )
    assert "over 4 independent searches" in found.text
    assert found.ranking[2]["ratio"]["value"] == pytest.approx(stats.gmean(HIGH) / stats.gmean(LOW))


def test_a_method_that_was_dropped_early_is_set_against_the_searches_that_it_shares(repeated):
    found = verdict(
        repeated(
            {"a": LOW + [9 * loss for loss in LOW], "b": LEVEL + [9 * loss for loss in LEVEL], "c": HIGH},
            looks=ADAPTIVE_LOOKS,
        )
    )
    assert [(own["method"], own["searches"]) for own in found.ranking] == [("a", 8), ("b", 8), ("c", 4)]
    assert found.ranking[2]["ratio"]["value"] == pytest.approx(2.01, abs=0.01)


def test_a_single_search_ranks_settings_and_calls_no_method_behind(invented):
    found = verdict(invented({}, {"c": POOR, "b": NEARLY, "a": GOOD}))
    assert places(found) == [("a", 1, ["b", "c"]), ("b", 2, ["a", "c"]), ("c", 3, ["a", "b"])]
    assert found.text.splitlines()[0] == (
        "On t, the settings found for a score best, with test accuracy 85.0%. Next come those for b "
        "(84.3%) and c (55.1%)."
    )
    assert "searched only once" in found.text and "behind" not in found.text and "seeds" not in found.text


def test_a_search_that_finds_nothing_counts_as_its_start_and_an_infinite_score_as_lost(repeated):
    task = repeated(
        {
            "gaps": [0.1, None, 0.1, 0.1],
            "overflows": [0.01, 0.01, math.inf, 0.01],
            "a": HIGH,
            "never": [None] * 4,
        }
    )
    found = verdict(task)
    assert [own["method"] for own in found.ranking] == ["gaps", "a", "overflows", "never"]
    assert task.standings[0].value == pytest.approx(stats.gmean([0.1, 2, 0.1, 0.1]))
    assert "gaps found nothing in 1 of 4 searches, which count as its starting point." in found.text
    assert "overflows has no finite score in 1 of 4 searches" in found.text


def test_it_says_when_the_methods_own_theta_tells_another_story(repeated):
    assert "disagree" not in verdict(repeated({"a": LOW, "b": HIGH}, folder="alike")).text
    text = verdict(repeated({"a": LOW, "b": HIGH}, own={"b": 0.1})).text
    assert text.splitlines()[1] == (
        "The retrained and the own scores disagree. By each method's own θ, b would be first, with 0.100 "
        "against 0.240 for a. But a θ retrained on b's v scores only 0.482."
    )
    text = verdict(repeated({"a": LOW, "b": HIGH, "c": HIGH}, own={"b": 0.25, "c": 0.3}, folder="x")).text
    assert text.splitlines()[1] == (
        "The retrained and the own scores disagree. b's own θ scores 0.250, but a θ retrained on its v only "
        "0.482. Retraining also worsens the score of c."
    )


def test_an_own_theta_that_is_worse_than_the_retrained_one_flatters_nothing(repeated):
    text = verdict(repeated({"a": LOW, "b": HIGH}, own={"a": 3.0, "b": 2.0})).text
    assert "b would be first" in text and "only" not in text


def test_a_method_that_fell_behind_another_leader_is_not_said_to_trail_this_one(repeated):
    early, late = [0.2] * 8, [0.2, 0.24, 0.22, 0.23, 0.1, 0.1, 0.1, 0.1]
    losses = {"early": early, "late": late, "c": [0.25] * 4}
    found = verdict(repeated(losses, looks=ADAPTIVE_LOOKS))
    assert found.ranking[0]["method"] == "late" and found.ranking[2]["ratio"]["low"] < 1
    assert "c fell clearly behind an earlier leader" in found.text and "c is clearly" not in found.text


def test_a_better_score_from_fewer_searches_is_not_hidden(repeated):
    losses = {"a": LOW + LOW, "b": LEVEL + LEVEL, "new": [0.19, 0.31, 0.22, 0.21]}
    text = verdict(repeated(losses, looks=ADAPTIVE_LOOKS)).text
    assert "new scored better than a in the searches that they share, but had fewer searches." in text


def test_many_methods_that_cannot_run_take_one_short_sentence(invented):
    reasons = {f"m{number}": f"it cannot honour part {number % 3}" for number in range(24)}
    text = verdict(invented({}, {"a": GOOD}, left_out=reasons)).text
    assert text.splitlines()[1] == "24 other methods are left out, such as m0 (it cannot honour part 0)."


@pytest.mark.parametrize(("passes", "words"), [(100, "at most the passes"), (2, "10 times the passes")])
def test_the_black_box_is_not_said_to_have_spent_what_it_has_not(repeated, passes, words):
    (sweep,) = repeated({"a": LOW}, controls={"black_box": HIGH}).sweeps
    for run in sweep.controls()["black_box"]:  # each has spent 20
        run.settings["passes"] = passes
    assert f"with {words} of one search" in judge([sweep]).text


@pytest.mark.parametrize(
    ("black_box", "sentence"),
    [
        (HIGH, "scores 0.482, clearly worse than a."),
        (LEVEL, "which cannot be told apart from a: a bilevel method may not be needed here."),
        ([0.18, 0.9, 0.3, 0.7], "scores 0.429, worse than a, though that could be noise."),
        ([0.1, 0.16, 0.12, 0.1], "clearly better than a: no bilevel method is needed here."),
    ],
)
def test_the_controls_say_whether_v_was_learned_and_whether_a_method_was_needed(
    repeated, black_box, sentence
):
    losses = {"a": LOW, "b": [0.40, 0.62, 0.50, 0.42], "c": [0.9] * 4}
    text = verdict(repeated(losses, controls={"frozen_v": HIGH, "black_box": black_box})).text
    assert "With v left at its start, the score is 0.482. Learning v clearly helps a." in text
    assert (
        "The gain of b from learning v could be noise. The v of c does no better than a frozen one." in text
    )
    assert sentence in text


def test_a_frozen_run_that_does_harm_proves_nothing(invented):
    text = verdict(invented({"a": DONE}, {"a": GOOD, "frozen_v:a": POOR}, frozen_loss=10.3)).text
    assert "that control shows nothing" in text and "helps" not in text


@pytest.mark.parametrize(
    "change",
    [
        {"data_checksum": "other"},
        {"task_code": Fingerprint({"Task.inner": "edited"})},
        {"evidence": {"the value of g": [1.1]}},
        {"test_evidence": {"the rows of test": "b"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_folders_whose_task_differs_are_not_ranked_together(invented, change):
    same = {"evidence": {"the value of g": [1.0]}, "test_evidence": {"the rows of test": "a"}}
    mine, theirs = (
        invented({}, {"a": POOR}, folder="x", **same),
        invented({}, {"b": GOOD}, folder="y", **same | change),
    )
    with pytest.raises(UsageError, match="cannot be ranked together"):
        verdict(mine, theirs)


def test_methods_that_never_finish_lose_a_seed_or_cannot_run(invented):
    trials = {"never": [("diverged", None)], "fragile": DONE, "steady": DONE}
    scores = {"fragile": [0.99, None, 0.98], "steady": POOR}
    found = verdict(invented(trials, scores, left_out={"saba": "it needs a finite sum."}))
    assert [entry[:2] for entry in places(found)] == [("steady", 1), ("fragile", 2), ("never", 3)]
    assert found.ranking[-1]["tied_with"] == []
    assert "never never finished a trial, and is ranked last." in found.text
    assert "fragile has no finite score on 1 of 3 seeds" in found.text
    assert "Left out: saba (it needs a finite sum)." in found.text


@pytest.mark.parametrize(
    ("frozen", "sentence"),
    [
        (POOR, "Learning v clearly helps the settings found for a."),
        (NEARLY, "The gain of a from learning v could be noise."),
        ([0.95, 0.8, 0.85], "score 86.7%. The v of a does no better than a frozen one."),
        ([0.8999, 0.7999, 0.84989], "The v of a does no better than a frozen one."),
    ],
)
def test_whether_v_learned_anything(invented, frozen, sentence):
    assert sentence in verdict(invented({"a": DONE}, {"a": GOOD, "frozen_v:a": frozen})).text


def test_a_plain_control_with_fewer_seeds_is_said_to_be_judged_on_those(repeated):
    text = verdict(repeated({"a": [0.2, 0.3, 0.9, 0.9]}, controls={"plain": [0.25, 0.31]})).text
    assert "“plain” (0.278), scores worse than a on the control's 2 seeds, though" in text


def test_a_plain_control_that_wins_is_named_but_an_oracle_is_no_rival(invented):
    scores = {"a": POOR, "plain": GOOD, "true_labels": [0.99, 0.98, 0.97]}
    text = verdict(invented({"a": DONE}, scores, display=Display(oracles=["true_labels"]))).text
    assert "A plain control, “plain” (85.0%), beats every method." in text
    text = verdict(invented({"a": DONE}, {"a": GOOD, "plain": POOR}, folder="other")).text
    assert "The best plain control, “plain” (55.1%), scores worse than a." in text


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


def test_mean_ranks_over_tasks_are_scipys_and_their_bounds_follow_the_clear_leads(repeated):
    table = {"t1": (LOW, LEVEL, HIGH), "t2": (LEVEL, LOW, HIGH), "t3": (LOW, HIGH, HIGH)}
    tasks = [repeated(dict(zip("abc", row, strict=True)), task=name) for name, row in table.items()]
    expected = stats.rankdata([[sum(own) for own in row] for row in table.values()], axis=1).mean(axis=0)
    standings = rank_tasks(tasks)
    assert [entry.value for entry in standings] == pytest.approx(expected)
    assert standings[0].bounds == pytest.approx((1, 5 / 3))
    assert standings[0].tied_with == ["b"]  # one clear lead in three tasks is not enough
    assert verdict(*tasks).text.startswith("Over 3 tasks, a has the best mean rank, 1.3")


def test_a_task_with_fewer_methods_is_stretched_and_the_verdict_says_who_missed_it(invented):
    whole = invented({}, {"a": GOOD, "b": NEARLY, "c": POOR}, task="t1")
    part = invented({}, {"a": POOR, "c": GOOD}, task="t2")
    assert [entry.value for entry in rank_tasks([whole, part])] == [2, 2, 2]
    assert "b ran on only some of the tasks, and is ranked on those." in verdict(whole, part).text


def test_folders_of_one_task_are_one_comparison(invented):
    mine, theirs = invented({}, {"a": POOR}, folder="x"), invented({}, {"a": GOOD, "b": NEARLY}, folder="y")
    assert [entry["method"] for entry in verdict(mine, theirs).ranking] == ["a (y)", "b", "a (x)"]


def test_a_profiles_ratios(invented):
    trials = {"a": DONE, "b": [("finished", 1.9)], "c": [("diverged", None)]}
    task = invented(trials, {"a": [0.9, 0.7], "b": [0.3, 0.5]})
    assert score_ratios(task) == pytest.approx({"a": 1, "b": 2, "c": math.inf})
    task.winners[0].curves[0].insert(1, (2, {"val2_loss": 1.8, "oracle_cost": 4.0}))
    task.winners[0].curves.pop()
    assert cost_ratios(task) == {"a": 1, "b": 5, "c": math.inf}
