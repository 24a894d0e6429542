import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score

from bisweep.errors import UsageError
from bisweep.labels import clean
from bisweep.labels.scoring.models import Ridge
from bisweep.labels.scoring.noise import NoiseModel


@pytest.fixture(scope="module")
def digits():
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(7).permutation(len(labels))[:600]
    return pixels[order[:500]], labels[order[:500]], pixels[order[500:]], labels[order[500:]]


@pytest.mark.parametrize(("rate", "with_trusted"), [(0.05, True), (0.05, False), (0.6, True)])
def test_it_finds_labels_moved_to_the_next_class(rate, with_trusted, digits):
    """At 60% the wrong label is the commoner one, so only the trusted rows can tell."""
    pixels, truth, *trusted = digits
    wrong = np.arange(500) < rate * 500
    findings = clean(pixels, (truth + wrong) % 10, *(trusted if with_trusted else ()))
    assert f1_score(wrong, findings.flagged) > 0.85
    assert findings.suspicion.mean() == pytest.approx(rate, rel=0.25)
    assert (findings.suggested_label == truth).mean() > 0.93
    assert any("weaker" in note for note in findings.notes) != with_trusted


def test_clean_labels_are_left_alone_in_a_wide_table(digits):
    pixels, truth, trusted, trusted_labels = digits
    wide, trusted = (torch.tensor(rows).reshape(-1, 8, 8).repeat(1, 3, 3) for rows in (pixels, trusted))
    assert clean(wide, torch.tensor(truth), trusted, trusted_labels).flagged.mean() < 0.01


def test_a_frame_comes_back_whole_and_the_same_each_time(doubtful, trusted, truth):
    frame = doubtful.set_axis(doubtful.index[::-1] // 2).assign(
        when=pd.date_range("2024-01-01", periods=120, tz="UTC"),
        ripe=pd.array([True, False, None, True] * 30),
        mixed=[1, "two", None, 4.5] * 30,
        nothing=None,
    )
    sure = trusted.assign(when="2024-02-01", ripe="TRUE", mixed=1, nothing=np.nan)
    before = frame.copy()
    findings = clean(frame, "kind", sure, exclude="origin")
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(findings.table[list(frame)], before)
    assert findings.table["suggested_label"].tolist() == truth.tolist()
    assert [column.use for column in findings.columns[3:]] == ["date", "category", "category", "left out"]
    np.testing.assert_array_equal(clean(frame, "kind", sure, exclude="origin").suspicion, findings.suspicion)


def test_a_trusted_row_that_is_in_the_table_too_has_the_last_word(doubtful, truth):
    checked = doubtful[:30].assign(kind=truth[:30])
    checked.loc[3, "kind"] = doubtful.loc[3, "kind"]  # unlikely from its features, but checked
    findings = clean(doubtful, "kind", checked)
    assert findings.suspicion[[0, 3, 13]].tolist() == [0, 0, 1]
    assert findings.suggested_label[:30].tolist() == checked["kind"].tolist()


def test_empty_labels_and_slips_are_flagged_with_a_suggestion(doubtful, trusted, truth):
    doubtful.loc[[0, 1], "kind"] = [None, "paer"]
    findings = clean(doubtful, "kind", trusted, absent_classes="wrong")
    assert findings.flagged[:2].all() and findings.suggested_label.tolist() == truth.tolist()
    assert findings.by_class["rows"].sum() == 118


def test_a_class_can_be_kept_without_trusted_rows(doubtful, trusted, truth):
    findings = clean(doubtful, "kind", trusted[trusted["kind"] != "plum"], absent_classes="keep")
    assert findings.suggested_label.tolist() == truth.tolist()
    assert "A class has no trusted rows" in findings.notes[-1]


def test_it_says_when_the_columns_do_not_predict_the_label():
    random = np.random.default_rng(0)
    findings = clean(random.normal(size=(300, 3)), random.random(300) < 0.5)
    assert "say little about the label" in findings.notes[-1]
    assert findings.suggested_label.dtype == bool


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.eye(20), [0, 1]), {}, r"20 rows, but its labels have shape \(2,\)"),
        ((np.arange(20), [0, 1] * 10), {}, "rows and columns"),
        ((np.eye(20), [0, 1] * 10, np.eye(20)), {}, "trusted_labels"),
        ((np.eye(20), [0, 1] * 10, np.eye(10), [0, 1] * 5), {}, "columns differ"),
        ((np.eye(20), [0, 1] * 10), {"exlude": 1}, "Did you mean 'exclude'"),
    ],
)
def test_mistaken_calls_are_refused(arguments, options, message):
    with pytest.raises(UsageError, match=message):
        clean(*arguments, **options)


def test_held_out_scores_equal_a_fit_without_the_row():
    generator = torch.Generator().manual_seed(0)
    features, targets = torch.randn(25, 6, generator=generator), torch.randn(25, 3, generator=generator)
    ridge = Ridge(features.clone())
    ridge.gains, ridge.leverages = ridge.gains[:, 8:9], ridge.leverages[:, 8:9]
    penalty = 1 / ridge.gains[0, 0] - ridge.components[:, 0].square().sum()
    rest, rest_targets = features[1:] - features[1:].mean(dim=0), targets[1:]
    weights = torch.linalg.solve(rest.T @ rest + penalty * torch.eye(6), rest.T @ rest_targets)
    expected = (features[0] - features[1:].mean(dim=0)) @ weights + rest_targets.mean(dim=0)
    torch.testing.assert_close(ridge.held_out(targets)[0], expected, atol=1e-4, rtol=0)


def test_the_noise_model_recovers_a_known_transition_and_is_calibrated():
    generator = torch.Generator().manual_seed(0)
    transition = torch.tensor([[0.7, 0.3, 0.0], [0.05, 0.9, 0.05], [0.1, 0.1, 0.8]])
    logits = 4 * torch.randn(8000, 3, generator=generator)
    truth = logits.softmax(dim=1).multinomial(1, generator=generator)[:, 0]
    given = transition[truth].multinomial(1, generator=generator)[:, 0]
    trusted = torch.arange(8000) < 1000
    scores = [logits / 4, torch.randn(8000, 3, generator=generator)]

    noise = NoiseModel(scores, given.where(~trusted, -1), truth.where(trusted, -1), seed=0, slips=True)
    torch.testing.assert_close(noise.transition(), transition, atol=0.03, rtol=0)
    exact = logits.softmax(dim=1) * transition.T[given]
    assert (noise.posterior(given) - exact / exact.sum(dim=1, keepdim=True)).abs().mean() < 0.02


def blobs(rows, apart, seed=0):
    random = np.random.default_rng(seed)
    truth = random.integers(3, size=rows)
    return random.normal(size=(rows, 4)) + apart * np.eye(4)[truth], truth


@pytest.mark.parametrize("in_table", [False, True])
def test_trusted_rows_overrule_a_rule_that_the_other_labels_teach(in_table):
    points, truth = blobs(600, apart=3)
    given = np.where(points[:, 3] > 0.3, 0, truth)
    rows = slice(None if in_table else 100, None)
    wrong = (given != truth)[rows]
    findings = clean(points[rows], given[rows], points[:100], truth[:100])
    assert findings.systematic and "mistakes are systematic" in findings.notes[-1]
    assert f1_score(wrong, findings.flagged) > 0.85
    assert findings.wrong_share == pytest.approx(wrong.mean(), abs=0.05)
    low, high = findings.wrong_share_interval
    assert 0.1 < low < wrong.mean() < high < 0.4


def test_weak_models_widen_the_interval_until_rows_of_the_table_are_checked():
    points, truth = blobs(700, apart=1.5)
    apart = clean(points[150:], truth[150:], points[:150], truth[:150])
    assert apart.wrong_share_interval[1] > 0.25 and "may be wrong than are flagged" in apart.notes[0]
    assert clean(points, truth, points[:150], truth[:150]).wrong_share_interval[1] < 0.15


def test_with_no_trusted_rows_it_says_that_it_cannot_see_such_a_rule():
    points, truth = blobs(300, apart=3)
    findings = clean(points, np.where(points[:, 3] > 0.3, 0, truth))
    assert not findings.systematic and "cannot see systematic mistakes" in findings.notes[0]


def test_trusted_rows_with_other_class_shares_are_no_contradiction():
    points, truth = blobs(1500, apart=2)
    table = np.flatnonzero((truth == 0) | (np.arange(1500) % 5 == 0))
    findings = clean(points[table], truth[table], *blobs(150, apart=2, seed=1))
    assert not findings.systematic and findings.flagged.mean() < 0.01


@pytest.mark.parametrize(("copies", "jitter"), [(2, 0), (2, 0.01), (5, 0.01)])
def test_copies_of_a_row_do_not_vouch_for_its_label(copies, jitter):
    points, truth = blobs(200, apart=6)
    wrong = np.arange(200) % 20 == 0
    points = np.tile(points, (copies, 1)) + jitter * np.random.default_rng(1).normal(size=(200 * copies, 4))
    findings = clean(points, np.tile((truth + wrong) % 3, copies))
    assert findings.flagged.tolist() == np.tile(wrong, copies).tolist()


def test_one_row_of_a_rare_class_hides_no_mistakes():
    points, truth = blobs(120, apart=6)
    wrong = np.arange(120) % 20 == 0
    findings = clean(np.vstack([points, np.full(4, 9)]), [*(truth + wrong) % 3, 9])
    assert findings.flagged[:120].tolist() == wrong.tolist()


def test_text_is_learnt_from(doubtful, truth):
    random = np.random.default_rng(0)
    traits = {"apple": ["crisp", "cider"], "pear": ["grainy", "perry"], "plum": ["stone", "prune"]}
    remarks = [f"lot {random.integers(10**4)} is {random.choice(traits[kind])}" for kind in truth]
    findings = clean(doubtful[["kind"]].assign(remark=remarks), "kind")
    assert findings.columns[0].use == "text" and findings.suggested_label.tolist() == truth.tolist()
