import shlex
import tomllib
from dataclasses import fields, replace

import pytest

from bisweep.orchestrator.cli.parser import parser
from bisweep.orchestrator.planning.options import Options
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


def follow(listing, trained, out):
    """Run the listing's command, as the command line reads it."""
    given = vars(parser().parse_args(shlex.split(listing.command)[1:]))
    names = {each.name for each in fields(Options)} - {"settings", "command", "prune", "out"}
    assert not given["prune"]
    return trained(out, given["task"], **{name: given[name] for name in names})


def outcomes(runs):
    return [(run.settings, run.seed, run.steps, run.metrics["distance"]) for run in runs]


@pytest.mark.parametrize("budget", [{}, {"cost": 60.0}], ids=["steps", "cost"])
def test_the_reports_commands_repeat_the_sweep_and_its_winner(trained, tmp_path, budget):
    (tmp_path / "mine.toml").write_text(RANGES)
    first = trained(tmp_path / "a b", "toy-coreset", space=tmp_path / "mine.toml", trials=2, **budget)
    (tmp_path / "mine.toml").unlink()
    whole, *winners = listings(first)
    for_disk = {path: text for each in (whole, *winners) for path, text in each.files().items()}
    replace_report(first.results.folder / "report", for_disk)

    again = follow(whole, trained, tmp_path / "again")
    assert list(again.plan["groups"]) == list(first.plan["groups"])
    assert outcomes(again.results.runs) == outcomes(first.results.runs)

    alone = follow(winners[1], trained, tmp_path / "alone")
    assert len(alone.results.trials) == 1
    assert outcomes(alone.winners[0].runs) == outcomes(first.winners[1].runs)


def test_odd_names_and_plugins_survive(invented):
    name = 'a."b"\\ <η>'
    findings = invented({name: [("finished", 0.5)]})
    command = "bisweep sweep t --plugin 'my file.py' --plugin=b.py"
    findings.results.manifest = replace(findings.results.manifest, command=command)
    given, _, winner = listings(findings)
    assert given.command == command
    assert shlex.split(winner.command)[-4:] == ["--plugin", "my file.py", "--plugin", "b.py"]
    assert tomllib.loads(winner.space)["method"] == {name: {"rate": 1}}
