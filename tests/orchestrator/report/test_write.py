import csv
import html
import json
import re
import socket
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from bisweep.errors import UsageError
from bisweep.orchestrator.report import write
from bisweep.orchestrator.report.output import RECORD, replace_report
from bisweep.orchestrator.store.folder import COMPARISON, write_json
from bisweep.orchestrator.tracking.attach import attach
from bisweep.orchestrator.tracking.store import Store


def test_names_stay_text_everywhere(hostile, monkeypatch):
    names = list(hostile.spec.groups)
    drawn, save = set(), Figure.savefig

    def spy(figure, *arguments, **keywords):
        drawn.update(text.get_text().replace(r"\$", "$") for text in figure.findobj(Text))
        if keywords["format"] == "png" or figure.axes[0].get_xlabel() == "test accuracy (%)":  # PDFs are slow
            save(figure, *arguments, **keywords | {"dpi": 30})

    monkeypatch.setattr(Figure, "savefig", spy)
    files = write(hostile.folder)
    report = files[0].parent
    assert files[0] == hostile.folder / "report" / "index.html"
    assert set(files) == {path for path in report.rglob("*") if path.is_file() and path.name != RECORD}
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", path.name) for path in files)
    assert len(list((report / "winners").iterdir())) == len(names)
    assert drawn >= set(names)

    page = files[0].read_text(encoding="utf-8")
    assert not re.search("<script>|<i>|<b>&|<img src", page)
    assert all(f">{html.escape(name)}</" in page for name in names)
    assert all((report / link) in files for link in re.findall(r'<a href="([^#].*?)"', page))
    with (report / "tables/results.csv").open(encoding="utf-8") as table:
        assert [row["method"] for row in csv.DictReader(table)] == [f"'{names[0]}", *names[1:]]
    with (report / "figures/curves_steps.csv").open(encoding="utf-8") as table:
        assert {row["series"] for row in csv.DictReader(table)} == {f"'{names[0]}", *names[1:]}
    markdown = (report / "tables/results.md").read_text(encoding="utf-8")
    assert r"| =A1+\<b\>\&\_5%\$\\x\$ |" in markdown
    assert r"| \[η\]#{\~}\|^-- |" in markdown

    pdf = (report / "figures/ranking.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_an_unfinished_sweep_says_so(invented, unrendered, capsys):
    trials = {"a": [("finished", 0.5), ("unfinished", 0.1)], "b": [("unfinished", 0.9)]}
    page, *_ = write(invented(trials, complete=False).sweeps[0].folder)
    assert "unfinished: 1 of 3 trials have ended" in page.read_text(encoding="utf-8")
    assert "unfinished" in capsys.readouterr().err
    table = (page.parent / "tables/results.md").read_text(encoding="utf-8")
    assert "| a (provisional) | 0.5000 |" in table
    assert "| b (provisional) | 0.9000 at step 10 |" in table
    assert "unfinished sweep" in table


def test_a_sweep_with_no_result_still_has_a_report(invented):
    folder = invented({"a": [("diverged", None), ("failed", None)]}).sweeps[0].folder
    assert "no method has a result" in write(folder)[0].read_text(encoding="utf-8")


@pytest.mark.parametrize("harm", ["removed", "emptied", "cut short", "no rows"])
@pytest.mark.parametrize("complete", [True, False])
def test_a_harmed_ledger_is_named_and_gives_no_report(invented, harm, complete):
    ledger = invented({"a": [("finished", 0.5)]}, complete=complete).sweeps[0].folder / "ledger.db"
    if harm == "removed":
        ledger.unlink()
    elif harm == "no rows":
        with closing(sqlite3.connect(ledger)) as database, database:
            database.execute("DELETE FROM runs")
    else:
        ledger.write_bytes(ledger.read_bytes()[: 0 if harm == "emptied" else 5000])
    with pytest.raises(UsageError, match=r"cannot read .*ledger\.db|holds no runs yet"):
        write(ledger.parent)
    assert not (ledger.parent / "report").exists()


def test_a_comparison_has_a_chapter_for_each_task_that_has_begun(invented, unrendered, command, tmp_path):
    for task in ("one", "two"):
        invented({}, {"a": [0.9, 0.8], "b": [0.7, 0.65]}, task=task)
    write_json(tmp_path / COMPARISON, {"format": 2, "tasks": ["one", "two", "three"]})
    result = command("report", tmp_path, "--json")
    names = {Path(path).relative_to(tmp_path / "report").as_posix() for path in result.json["files"]}
    assert names >= {
        "figures/profile_score.pdf",
        "tables/results.tex",
        "tables/ranking.csv",
        "two/tables/results.csv",
    }
    assert "three has no runs yet" in result.stderr
    assert "Over 2 tasks, a has the best mean rank" in result.stderr


def test_several_folders_and_chosen_methods_go_where_they_are_sent(invented, unrendered, command, tmp_path):
    invented({}, {"a": [0.9], "b": [0.7]}, folder="x")
    invented({}, {"c": [0.95]}, folder="y")
    out = tmp_path / "both"
    result = command("report", tmp_path / "x", tmp_path / "y", "--methods", "b,c", "--out", out)
    assert result.stdout == f"{out / 'index.html'}\n"
    with (out / "tables/ranking.csv").open(encoding="utf-8") as table:
        assert [row["method"] for row in csv.DictReader(table)] == ["c", "b"]
    assert "'d'" in command("report", tmp_path / "x", "--methods", "d", expect=2).stderr
    assert not (tmp_path / "x/report").exists()


def test_a_folder_that_is_no_sweep_is_refused_untouched(tmp_path):
    with pytest.raises(UsageError, match="holds no sweep"):
        write(tmp_path)
    assert not list(tmp_path.iterdir())


def test_stale_files_go_and_a_users_files_stay(tmp_path):
    report = tmp_path / "report"
    replace_report(report, dict.fromkeys(["t/stale", "t/stale-edited", "t/edited.tex", "same"], b"old"))
    for name in ("t/stale-edited", "t/edited.tex", "t/notes", "clash"):
        (report / name).write_bytes(b"mine")
    warnings = replace_report(report, dict.fromkeys(["t/edited.tex", "same", "clash"], b"new"))
    found = {
        re.sub(r"-[0-9a-f]{8}", "", path.relative_to(report).as_posix()): path.read_bytes()
        for path in report.rglob("[!.]*")
        if path.is_file()
    }
    mine = dict.fromkeys(["t/stale-edited", "t/edited.yours.tex", "t/notes", "clash.yours"], b"mine")
    assert found == mine | dict.fromkeys(["t/edited.tex", "same", "clash"], b"new")
    assert len(warnings) == 2


def test_what_cannot_be_written_or_read_is_named(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(UsageError, match=r"cannot write the report: .*file"):
        replace_report(tmp_path / "file", {"a": b""})
    (tmp_path / RECORD).write_text(json.dumps({"format": 99}))
    with pytest.raises(UsageError, match="newer bisweep"):
        replace_report(tmp_path, {"a": b""})


def test_an_absent_server_is_a_warning(hostile):
    with socket.socket() as deaf:  # ours, and not listening
        deaf.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        (warning,) = attach(
            Store(hostile.folder, replace(hostile.spec, tracking_uri=uri), uri), ["key"], "page"
        )
    assert f"not attached in MLflow at {uri}" in warning
