"""The ways in which a dirty table could pass for a clean one, and the review that follows a first run."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from bisweep.labels import clean

NAMES = np.array(["ash", "beech", "cedar"])


def slipped(rows, apart, rate, classes=3, seed=0):
    """Points, their true classes, and labels of which some were moved to another class at random."""
    random = np.random.default_rng(seed)
    truth = random.integers(classes, size=rows)
    points = random.normal(size=(rows, 5)) + apart * np.eye(5)[truth]
    given, slips = truth.copy(), random.random(rows) < rate
    given[slips] = (given[slips] + random.integers(1, classes, slips.sum())) % classes
    return points, truth, given


def frame(points, labels):
    return pd.DataFrame(points).add_prefix("x").assign(kind=labels)


def with_cells(values, rows, cells):
    values = np.array(values, dtype=object)
    values[rows] = cells
    return values


@pytest.fixture(scope="module")
def ruled():
    """A rule reads one of the two columns that matter, and so gets a quarter of the labels wrong."""
    random = np.random.default_rng(0)
    points = random.normal(size=(800, 6))
    truth = (points[:, 0] + points[:, 1] + 0.8 * random.normal(size=800) > 0).astype(int)
    checked = np.isin(np.arange(800), random.choice(800, 150, replace=False))
    return points, truth, (points[:, 0] > 0).astype(int), checked


def test_a_copy_of_the_label_with_a_blank_cell_hides_nothing():
    points, truth, given = slipped(600, apart=5, rate=0.08)
    findings = clean(frame(points, given).assign(name=with_cells(NAMES[given], 5, "")), "kind")
    assert f1_score(given != truth, findings.flagged) > 0.95
    assert findings.columns[-1].use == "left out" and "repeats the label" in findings.columns[-1].detail


COPIES = {
    "half blank": lambda given, truth: {"name": with_cells(NAMES[given], slice(None, None, 2), "")},
    "a code with gaps": lambda given, truth: {"code": with_cells(10 * given, slice(None, None, 9), "NA")},
    "one that differs": lambda given, truth: {"name": with_cells(NAMES[given], 0, NAMES[given[0] - 1])},
    "a typo": lambda given, truth: {"name": with_cells(NAMES[given], [0, 1], ["ahs", "?!"])},
    "one-hot": lambda given, truth: {f"is {name}": NAMES[given] == name for name in NAMES},
    "a coarser class": lambda given, truth: {"group": np.where(given == 0, "broad", "narrow")},
}


@pytest.mark.parametrize("form", COPIES)
def test_columns_that_the_label_dictates_are_left_out(form, read):
    points, truth, given = slipped(600, apart=4, rate=0.1)
    table = frame(points, given)
    found = read(table.assign(**COPIES[form](given, truth)))
    np.testing.assert_array_equal(found.features, read(table).features)


def test_stale_copies_are_left_out_after_many_labels_were_corrected(read):
    points, truth, given = slipped(600, apart=4, rate=0.15)
    table = frame(points, np.where(np.arange(600) < 240, truth, given))
    assert read(table.assign(name=NAMES[given], code=given)).features.shape[1] == 5


@pytest.mark.parametrize(("apart", "rate"), [(4, 0.015), (4, 0.08), (0, 0.05)])
def test_a_column_that_shows_the_true_class_is_kept(apart, rate, read):
    points, truth, given = slipped(600, apart, rate)
    assert read(frame(points, given).assign(bark=NAMES[truth])).columns[-1].use == "category"


def test_checked_rows_may_be_corrected_in_the_table_too(ruled):
    points, truth, given, checked = ruled
    wrong, table = (given != truth)[~checked], frame(points, np.where(checked, truth, given))
    apart = f1_score(wrong, clean(table[~checked], "kind", table[checked]).flagged)
    findings = clean(table, "kind", table[checked])
    assert f1_score(wrong, findings.flagged[~checked]) > max(apart - 0.03, 0.45) and findings.systematic

    told = clean(table, "kind", table[checked].assign(label_before_check=given[checked]))
    assert findings.wrong_share < told.wrong_share < wrong.sum() / 800 < told.wrong_share_interval[1]
    assert not told.flagged[checked].any()


def test_corrected_rows_do_not_vouch_for_a_table_that_the_models_cannot_judge():
    points, truth, given = slipped(800, apart=1.5, rate=0.15)
    given[:200] = truth[:200]
    low, high = clean(points, given, points[:200], truth[:200]).wrong_share_interval
    assert low < (given != truth).mean() < high


@pytest.fixture(scope="module")
def reviewed():
    points, truth, given = slipped(1000, apart=2.5, rate=0.1)
    first = clean(points, given)
    return points, truth, given, first, np.argsort(-first.suspicion)[:100]


def test_reviewing_the_top_of_the_list_improves_the_result(reviewed):
    points, truth, given, first, top = reviewed
    second, wrong = clean(points, given, points[top], truth[top]), given != truth
    assert first.wrong_share == pytest.approx(wrong.mean(), abs=0.03)
    assert second.wrong_share == pytest.approx(wrong.mean(), abs=0.015) and not second.systematic
    assert f1_score(wrong, second.flagged) > f1_score(wrong, first.flagged) + 0.03
    assert any("no random sample" in note for note in second.notes)


@pytest.mark.parametrize("removed", [False, True])
def test_top_rows_that_were_corrected_or_removed_are_no_sign_of_a_rule(removed, reviewed):
    points, truth, given, _, top = reviewed
    rows = np.delete(np.arange(1000), top if removed else [])
    labels = with_cells(given, top, truth[top]).astype(int)
    second = clean(points[rows], labels[rows], points[top], truth[top])
    assert not second.systematic and second.flagged.mean() < 0.03


def test_reviewed_rows_need_not_show_every_class(doubtful, truth):
    checked = doubtful.assign(kind=truth)[truth != "plum"][:12]
    assert clean(doubtful, "kind", checked).suggested_label.tolist() == truth.tolist()


def test_a_crowds_slips_are_flagged_without_trusted_rows_but_hard_rows_are_not():
    """Careful people slip towards the class that a hard row looks like, and careless ones anywhere."""
    random = np.random.default_rng(0)
    points, truth, _ = slipped(1000, apart=2.3, rate=0, classes=5)
    seen = (points + random.normal(size=points.shape)).argmax(axis=1)
    given = np.where(random.random(1000) < 0.25, random.integers(5, size=1000), seen)
    assert f1_score(given != truth, clean(points, given).flagged) > 0.72
    assert clean(points, truth).flagged.mean() < 0.03


def test_weak_models_are_not_taken_for_wrong_labels():
    points, truth, _ = slipped(300, apart=0.5, rate=0, classes=2)
    findings = clean(points, truth)
    assert findings.flagged.mean() < 0.03 and findings.wrong_share_interval == (0, 1)


def test_with_no_trusted_rows_a_rule_gets_no_clean_bill(ruled):
    points, _, given, _ = ruled
    findings = clean(points, given)
    assert findings.wrong_share is None and findings.wrong_share_interval[1] == 1
    assert findings.by_class["wrong_share"].isna().all() and len(set(findings.sample)) == 200


@pytest.mark.parametrize("dirty", [False, True])
def test_the_sample_settles_what_the_evidence_cannot(dirty, save, run_clean, tmp_path):
    """The dirty labels are drawn from p(class | row), so no model can tell them from true ones."""
    points, truth, _ = slipped(750, apart=1.3, rate=0)
    drawn = (1.3 * points[:, :3] + np.random.default_rng(1).gumbel(size=(750, 3))).argmax(axis=1)
    given, true = (drawn if dirty else truth)[:600], truth[:600]
    path, out = save(frame(points[:600], NAMES[given]).assign(id=range(600))), tmp_path / "out.csv"
    elsewhere = save(frame(points[600:], NAMES[truth[600:]]).assign(id=range(600, 750)), "trusted.csv")
    summary, wrong = run_clean(path, out, "--trusted", elsewhere, "--json"), given != true
    assert summary["wrong_share"] is None and summary["classes"][0]["wrong_share"] is None
    assert summary["wrong_share_interval"][0] <= wrong.mean() < summary["wrong_share_interval"][1]
    written = pd.read_csv(out)
    assert 0 < written["flagged"].mean() < 0.03
    assert roc_auc_score(points[:600, :3].argmax(axis=1) != given, written["suspicion"]) > 0.9

    # A spreadsheet sorts the rows and rounds their numbers.
    sample = pd.read_csv(summary["sample"]).sort_values("kind").round(6)
    save(sample.assign(kind=NAMES[true[sample["id"]]]), summary["sample"])
    settled = run_clean(path, out, "--trusted", summary["sample"], "--json")
    low, high = settled["wrong_share_interval"]
    assert low <= wrong.mean() < high < low + 0.16 and settled["sample"] is None
    assert settled["wrong_share"] == pytest.approx(wrong.mean(), abs=0.06)
    assert pd.read_csv(out)["suspicion"][sample["id"]].tolist() == wrong[sample["id"]].tolist()
