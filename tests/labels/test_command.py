import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from bisweep.errors import UsageError
from bisweep.labels import output


def test_it_finds_the_wrong_rows_and_estimates_their_share(
    save, run_clean, doubtful, trusted, truth, tmp_path
):
    out, sure = tmp_path / "out.csv", save(trusted, "trusted.csv")
    summary = run_clean(save(doubtful), out, "--trusted", sure, "--json")
    written, wrong = pd.read_csv(out), doubtful["kind"] != truth
    assert list(written) == [*doubtful, "suspicion", "flagged", "suggested_label"]
    assert written["flagged"].tolist() == wrong.tolist()
    assert written["suggested_label"].tolist() == truth.tolist()
    assert (summary["rows"], summary["flagged"], summary["sweep"]) == (120, 12, None)
    low, high = summary["wrong_share_interval"]
    assert 0 < low < 0.1 < high < 0.25 and not summary["systematic"]
    shares = {entry["label"]: entry["wrong_share"] for entry in summary["classes"]}
    assert shares == pytest.approx(wrong.groupby(doubtful["kind"]).mean().to_dict(), abs=0.02)
    assert sure.read_text() == trusted.to_csv(index=False)


def test_rows_are_written_back_as_they_were_typed(save, run_clean, doubtful, tmp_path):
    frame = doubtful.assign(
        id=[f"{row:05}" for row in doubtful.index], note=["NA", 'a;"b"\nc', "=1+1", ""] * 30
    )
    frame["kind"] = frame["kind"].replace("pear", "pear; ripe")
    frame.loc[0, "kind"] = " APPLE"
    rows = frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n").split("\r\n")[:-1]
    path = save("\ufeffFruit\r\n" + "\r\n".join([*rows[:9], ";;;;;", *rows[9:]]))
    printed = run_clean(path, tmp_path / "out.csv")

    written = (tmp_path / "out.csv").read_bytes().decode().split("\r\n")[:-1]
    assert written[0] == f"\ufeff{rows[0]};suspicion;flagged;suggested_label"
    assert all(new.startswith(f"{old};") for old, new in zip(rows[1:], written[1:], strict=True))
    assert written[1].endswith(";false; APPLE") and written[14].endswith(';true;"pear; ripe"')
    for said in ("number: 'weight', 'price'", "identifier: 'id'", "1 line(s) above the header", "weaker"):
        assert said in printed


def test_parquet_keeps_its_types_and_its_embeddings_are_used(save, run_clean, doubtful, truth, tmp_path):
    vectors = np.eye(3, dtype="f4")[np.arange(120) % 3] + np.random.default_rng(0).normal(0, 0.1, (120, 3))
    numbers = {"apple": 10, "pear": 20, "plum": 30}
    frame = pd.DataFrame({"vector": list(vectors), "kind": doubtful["kind"].map(numbers).astype("int8")})
    path = save(frame, "table.parquet")
    run_clean(path, tmp_path / "out.parquet")
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.select(["vector", "kind"]).equals(pq.read_table(path))
    assert written["suggested_label"].to_pylist() == [numbers[kind] for kind in truth]
    assert [str(field.type) for field in written.schema][2:] == ["double", "bool", "int8"]

    run_clean(path, tmp_path / "out.tsv")
    as_text = pd.read_csv(tmp_path / "out.tsv", sep="\t", dtype=str)
    assert as_text.loc[3, ["vector", "kind", "flagged"]].tolist() == [str(vectors[3].tolist()), "20", "true"]


@pytest.mark.parametrize("name", ["table.csv", "trusted.csv"])
@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_inputs_are_never_overwritten(name, link, save, run_clean, doubtful, trusted, tmp_path):
    path, sure, out = save(doubtful), save(trusted, "trusted.csv"), tmp_path / name
    before = out.read_bytes()
    if link:
        out = tmp_path / "link.csv"
        getattr(out, link)(tmp_path / name)
    with pytest.raises(UsageError, match="never overwritten"):
        run_clean(path, out, "--trusted", sure)
    assert (tmp_path / name).read_bytes() == before


def test_a_failed_run_leaves_the_old_output_and_nothing_else(
    save, run_clean, doubtful, tmp_path, monkeypatch
):
    def fill_the_disk(layout, path, rows, added):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(output, "_write_as_typed", fill_the_disk)
    path, out = save(doubtful), save("old", "out.csv")
    with pytest.raises(UsageError, match=r"cannot write.*No space left"):
        run_clean(path, out, "--overwrite")
    assert out.read_text() == "old" and set(tmp_path.iterdir()) == {path, out}


@pytest.mark.parametrize(
    ("file", "out", "message"),
    [
        ("absent.csv", "out.csv", "cannot read.*No such file"),
        ("broken.parquet", "out.csv", "cannot read.*broken.parquet"),
        ("table.csv", "absent/out.csv", "cannot write --out"),
        ("table.csv", ".", "is a folder"),
        ("table.csv", "out.xlsx", "not supported"),
        ("result.csv", "out.csv", "already has 'flagged'"),
    ],
)
def test_bad_paths_are_refused(file, out, message, save, run_clean, doubtful, tmp_path):
    before = {save(doubtful), save("text", "broken.parquet"), save(doubtful.assign(flagged=1), "result.csv")}
    with pytest.raises(UsageError, match=message):
        run_clean(tmp_path / file, tmp_path / out)
    assert set(tmp_path.iterdir()) == before


def test_the_help_and_the_task_list_stay_light():
    code = (
        "import sys, bisweep.labels.command; assert not {'torch', 'pandas'} & set(sys.modules);"
        "import bisweep.labels.task; assert 'pandas' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "edit", [lambda text: text.replace("\n", ",seen\n"), lambda text: text.replace("true", "false")]
)
def test_a_reviewers_work_is_overwritten_only_on_request(edit, save, run_clean, doubtful, tmp_path):
    path, out = save(doubtful), tmp_path / "out.csv"
    run_clean(path, out, "--seed", 1)
    run_clean(path, out)
    written = out.read_text()
    for kept in (save(edit(written), "out.csv"), save(edit(written), "never-written.csv")):
        with pytest.raises(UsageError, match=r"not as clean wrote it.*--overwrite"):
            run_clean(path, kept)
        assert kept.read_text() == edit(written)
    run_clean(path, out, "--overwrite")
    assert out.read_text() == written


def test_work_that_is_saved_during_a_run_is_kept(tmp_path):
    out = tmp_path / "out.csv"
    with pytest.raises(UsageError, match="not as clean wrote it"), output.output(out, []):
        out.write_text("mine")
    assert out.read_text() == "mine"


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_sample_that_someone_has_begun_is_kept(suffix, save, run_clean, doubtful, truth, tmp_path):
    path, out = save(doubtful.assign(kind=truth)), tmp_path / f"out{suffix}"
    first, second = (tmp_path / f"out.sample-{number}{suffix}" for number in (1, 2))
    printed = run_clean(path, out)
    assert "There is no estimate" in printed and str(first) in printed and "estimated" not in printed
    first.write_text("begun")
    assert run_clean(path, out, "--json")["sample"] == str(second) and first.read_text() == "begun"
    assert run_clean(path, out, "--trusted", second, "--json")["wrong_share"] < 0.01


def test_rows_cut_from_the_result_serve_as_trusted_rows(save, run_clean, doubtful, truth, tmp_path):
    path, out = save(doubtful), tmp_path / "out.csv"
    run_clean(path, out)
    top = pd.read_csv(out).assign(kind=truth).nlargest(15, "suspicion")
    summary = run_clean(path, out, "--trusted", save(top, "top.csv"), "--json")
    assert summary["flagged"] == 12 and pd.read_csv(out)["suspicion"][top.index].isin([0, 1]).all()
