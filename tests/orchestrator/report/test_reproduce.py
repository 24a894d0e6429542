import html
import re
import shlex
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest

from bisweep.orchestrator.cli.parser import parser
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.report.output import replace_report
from bisweep.orchestrator.report.reproduce import listings

RANGES = """
methods = ["bome", "bsg1"]
steps = 4
seeds = 1
by = "inner_lr"
[task]
start = "left"
[shared]
outer_lr = { low = 0.01, high = 0.1, log = true }
[method.bome]
inner_lr = { of = "outer_lr", times = [0.5, 2] }
[method.bsg1]
inner_lr = [0.01, 0.05]
"""


def follow(listing, swept, out):
    """Run the listing's command, as the command line reads it."""
    given = vars(parser().parse_args(shlex.split(listing.command)[1:]))
    names = {entry.name for entry in fields(Options) if entry.metadata} - {"settings", "out"}
    return swept(out, given["task"], given["command"] == "compare", **{name: given[name] for name in names})


def outcomes(runs):
    return [(run.settings, run.seed, run.steps, run.metrics["distance"]) for run in runs]


@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"cost": 60.0},
        {"space": "auto", "methods": ["bome", "itd"], "cost": 30.0, "trials": 9, "seeds": 1},
        {
            "space": "auto",
            "methods": ["bome", "itd"],
            "cost": 30.0,
            "seeds": 1,
            "searches": 2,
            "controls": False,
        },
    ],
    ids=["steps", "cost", "auto", "searches"],
)
def test_the_reports_commands_repeat_the_sweep_and_its_winner(swept, tmp_path, monkeypatch, asked):
    (tmp_path / "mine.toml").write_text(RANGES)
    first = swept(tmp_path / "a b", "toy-coreset", **{"space": tmp_path / "mine.toml", "trials": 2} | asked)
    (tmp_path / "mine.toml").unlink()
    whole, *winners = listings(first, tmp_path / "report", tmp_path)
    monkeypatch.chdir(tmp_path)
    for_disk = {path: text for listing in (whole, *winners) for path, text in listing.files().items()}
    replace_report(tmp_path / "report", for_disk)

    again = follow(whole, swept, tmp_path / "again")
    assert again.spec.groups == first.spec.groups
    assert outcomes(again.sweeps[0].runs) == outcomes(first.sweeps[0].runs)

    alone = follow(winners[1], swept, tmp_path / "alone")
    assert len(alone.sweeps[0].trials) == 1
    file_alone = swept(tmp_path / "file", "toy-coreset", space=tmp_path / "report" / winners[1].path)
    assert file_alone.spec.budget == first.spec.budget
    assert outcomes(alone.winners[0].runs) == outcomes(first.winners[1].runs)


def test_a_command_runs_in_a_folder_that_was_moved(command, trained, unrendered, tmp_path, monkeypatch):
    given = ["toy-coreset", "--methods", "bome", "--steps", 4, "--trials", 2, "--seeds", 1, "--json"]
    first = command("sweep", *given, "--out", tmp_path / "first").json
    page = Path(command("report", tmp_path / "first").stdout.strip()).read_text(encoding="utf-8")
    assert str(tmp_path) not in page
    monkeypatch.chdir((tmp_path / "first").rename(tmp_path / "else where"))
    as_given, _, winner = map(html.unescape, re.findall("<pre>(bisweep .*?)</pre>", page))
    assert shlex.split(as_given) == ["bisweep", "sweep", *map(str, given)]
    again = command(*shlex.split(winner)[1:], "--json").json
    assert again["winners"]["bome"]["test"] == first["winners"]["bome"]["test"]


def test_odd_names_survive_and_plugins_are_found_from_the_folder(invented, tmp_path):
    name = 'a."b"\\ <η>'
    task = invented({name: [("finished", 0.5)]}, folder="runs/one")
    task.spec.command = "bisweep sweep t --plugin 'my file.py' --plugin=/b.py --out=runs/one"
    given, _, winner = listings(task, tmp_path / "runs/one/report", tmp_path / "runs/one")
    assert given.command == "bisweep sweep t --plugin '../../my file.py' --plugin /b.py"
    assert shlex.split(winner.command)[-4:] == shlex.split(given.command)[-4:]
    assert tomllib.loads(winner.space)["method"] == {name: {"rate": 1}}


def test_trials_that_a_users_own_program_chose_have_a_command_for_the_winner_alone(invented, tmp_path):
    task = invented({"a": [("finished", 0.5)]}, search="tune")
    task.spec.command = None
    assert [listing.path for listing in listings(task, tmp_path, tmp_path)] == ["winners/a.toml"]
