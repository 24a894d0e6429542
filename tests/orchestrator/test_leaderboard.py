import lzma
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from bisweep.orchestrator import Results, sweep
from bisweep.orchestrator.analysis.summary import summary
from bisweep.orchestrator.commands import archive
from bisweep.orchestrator.commands import leaderboard as board
from bisweep.search_spaces.shortlist import SHORTLISTS

PLUGIN = Path(__file__).parents[2] / "examples" / "new_method.py"
LASSO = board.entries()["lasso"]


@pytest.fixture
def stored(trained, unrendered, monkeypatch, tmp_path):
    """A board of one small result, whose task has a setting that is not its default."""
    settings = {"task.start": "left"}
    asked = {"methods": "bome", "space": "auto", "cost": 30, "trials": 2, "seeds": 2, "settings": settings}
    result = sweep("toy-coreset", out="first", **asked)
    monkeypatch.setattr(board, "STORED", tmp_path / "board")
    archive.pack(Path("first"), board.STORED / "toy.json.xz")
    trained.clear()
    return result


def test_a_users_method_runs_alone_on_the_stored_budget_and_is_ranked_beside_the_rest(
    stored, trained, command
):
    found = command("leaderboard", "--methods", "darts", "--plugin", PLUGIN, "--out", "mine", "--json").json
    assert {run.method for job in trained for run in job.runs} == {"darts"}
    assert {entry["method"] for entry in found["ranking"]} == {"darts", "bome"}
    (rank,) = (entry["rank"] for entry in found["ranking"] if entry["method"] == "darts")
    assert f" ranks {rank} of 2, with " in found["verdict"].splitlines()[0]
    assert "not a like-for-like" not in found["verdict"]
    theirs, mine = Results("mine/stored/toy"), Results(found["tasks"]["toy"]["out"])
    assert mine.spec.task_settings == theirs.spec.task_settings
    assert summary(theirs)["trials"] == stored["trials"]
    kept, whole = (side.curves(side.finals("bome"))[1] for side in (theirs, Results("first")))
    assert kept == [(step, pytest.approx(row, rel=1e-4)) for step, row in whole]
    archived = archive.spec_of(Path("mine/results/toy.json.xz"))
    assert replace(archived, task_code=mine.spec.task_code) == replace(mine.spec, command=None)
    assert not archived.task_code.changes(replace(mine.spec.task_code, built_in="since edited"))


def test_the_shortlists_methods_replace_their_stored_results(stored, command, monkeypatch):
    monkeypatch.setitem(SHORTLISTS, "rows", ("bome", "itd"))
    found = command("leaderboard", "--methods", "shortlist", "--out", "mine", "--json").json
    assert sorted(entry["method"] for entry in found["ranking"]) == ["bome", "itd"]
    assert found["verdict"].count(" of 2, with ") == 2 and not Path("mine/stored").exists()


def test_a_task_that_refuses_the_method_is_skipped_unless_it_was_named(stored, command):
    shutil.copy(LASSO, board.STORED)
    flags = ["--methods", "bsg1", "--seeds", 0, "--json"]
    printed = command("leaderboard", *flags)
    assert list(printed.json["tasks"]) == ["toy"] and "bsg1 cannot run on lasso" in printed.stderr
    assert "cannot honour" in command("leaderboard", "--tasks", "lasso", *flags, expect=2).stderr


def test_a_method_is_developed_beside_them_with_test_closed(stored, command):
    printed = command("leaderboard", "--methods", "itd", "--seeds", 0, "--json")
    assert {entry["method"] for entry in printed.json["ranking"]} == {"itd", "bome"}
    assert "warning: the report" not in printed.stderr
    assert printed.json["tasks"]["toy"]["winners"]["itd"]["test"] == {}
    again = command("leaderboard", "--methods", "bome", "--seeds", 0, "--json").json
    assert [entry["method"] for entry in again["ranking"]] == ["bome"]


def test_it_repeats_the_stored_result_or_scales_it_or_only_reports_it(stored, trained, command):
    assert command("leaderboard", "--stored", "--json").json["ranking"][0]["method"] == "bome"
    assert trained == []
    again = command("leaderboard", "--json").json["tasks"]["toy"]
    assert again["winners"]["bome"]["test"] == stored["winners"]["bome"]["test"]
    larger = Results(command("leaderboard", "--scale", 2, "--seeds", 0, "--json").json["tasks"]["toy"]["out"])
    assert (len(larger.trials), larger.spec.budget.amount) == (4, 60)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tasks quadratik", "quadratik"),
        ("--tasks ,", "no task"),
        ("--methods bomb", "bomb"),
        ("--scale 0", "scale"),
        ("--stored --methods bome", "runs nothing"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(command, tmp_path, flags, cause):
    assert cause in command("leaderboard", *flags.split(), "--out", tmp_path / "out", expect=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", board.entries())
def test_each_stored_result_is_of_todays_task_and_names_no_machine(name, needs_data, tmp_path):
    path = board.entries()[name]
    assert b'"/' not in lzma.decompress(path.read_bytes())
    results = Results(archive.unpack(path, tmp_path))
    spec = results.spec
    plan = board.plan_like(spec, board.Options())
    assert needs_data(plan.task).prepare() == results.spec.data_checksum
    assert plan.spec.task_settings == spec.task_settings
    assert {name: group.axes for name, group in plan.spec.groups.items()} == {
        name: group.axes for name, group in spec.groups.items()
    }
