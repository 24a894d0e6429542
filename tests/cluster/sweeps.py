"""Runs sweeps of plugin.py's tasks, and checks what they leave behind."""

import json
import math
import os
import shlex
import shutil
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest
from mlflow import MlflowClient

from bisweep.orchestrator import Results

from .processes import PATIENCE_SECONDS, Process

HERE = Path(__file__).parent
TPE_WITH_PRUNING = ["traced-toy", "--space", HERE / "space.toml", "--trials", 20, "--prune"]
TASK = "traced-digits"
#: Repeated searches with pruning, retraining and every control.
COMPARISON = [TASK, "--methods", "noisy,itd", "--searches", 3, "--trials", 6, "--steps", 10, "--prune"]
COMPARISON += ["--seeds", 1, "--checkpoint-seconds", 0]


class Sweep:
    """One command line, which can be started again and again."""

    def __init__(self, folder, *arguments, command="sweep"):
        self.folder, self.out, self.command = folder, folder / "out", command
        self.arguments = ["--plugin", HERE / "plugin.py", "--json", "--out", self.out, *arguments]
        self.driver = None
        (folder / "steps").touch()
        self.hold_at(math.inf)

    def start(self, *prefix, **environment):
        with (self.folder / "stdout").open("w") as stdout:
            self.driver = Process(
                [*prefix, sys.executable, "-m", "bisweep", self.command, *self.arguments],
                self.folder / "stderr",
                stdout=stdout,
                cwd=self.folder,
                env=os.environ | {"TRACE": str(self.folder), **environment},
            )
        return self

    def finish(self, expect=0):
        """What it printed, if it got as far as that."""
        assert self.driver.wait(PATIENCE_SECONDS) == expect, self.errors()
        assert "Traceback" not in self.errors() or self.printed()["failures"], self.errors()
        return self.printed()

    def printed(self):
        return json.loads((self.folder / "stdout").read_text() or '{"failures": []}')

    def errors(self):
        return self.driver.log.read_text()

    def hold_at(self, steps):
        """Let packs take this many steps in all, so that a sweep cannot outrun its test."""
        (self.folder / "limit.new").write_text(str(steps))
        (self.folder / "limit.new").replace(self.folder / "limit")

    def reach(self, steps, slack=0):
        self.hold_at(steps + slack)
        self.driver.until(lambda: len(self.steps()) >= steps)

    def steps(self):
        """Every step that a pack has begun."""
        return [json.loads(line) for line in (self.folder / "steps").read_text().split("\n")[:-1]]

    def workers(self):
        """The GPUs that were visible to each process that has begun a pack."""
        return [path.read_text() for path in self.folder.glob("began-*")]

    def repeats(self):
        """How many steps a run went back, each time that one did."""
        taken = defaultdict(list)
        for entry in self.steps():
            for run in entry["runs"]:
                taken[run].append(entry["step"])
        return [was + 1 - now for steps in taken.values() for was, now in pairwise(steps) if now != was + 1]

    def client(self):
        uri = Results(self.out).spec.tracking_uri or f"sqlite:///{self.out}/mlflow.db"
        return MlflowClient(uri, registry_uri=uri)

    def tracked(self):
        client = self.client()
        experiment = client.get_experiment_by_name(Results(self.out).spec.experiment)
        return client.search_runs([experiment.experiment_id], max_results=50_000)

    def curves(self, metric):
        """MLflow's points, by the key of their run."""
        history = self.client().get_metric_history
        return {
            run.data.tags["bisweep.key"]: sorted((p.step, p.value) for p in history(run.info.run_id, metric))
            for run in self.tracked()
        }


def grid(**settings):
    """The arguments for a small grid of traced-toy, with no final run."""
    chosen = {"outer_lr": 0.1, "theta_lr": 0.01} | settings
    flags = [f"--set={name}={values}" for name, values in chosen.items()]
    return ["traced-toy", "--space", HERE / "space.toml", "--seeds", 0, *flags]


def shared_comparison(network):
    """A comparison for pretend machines: its trace, their variable for that, and its arguments."""
    folder = network.shared / "job"
    folder.mkdir()
    sweep = Sweep(folder)
    shutil.copy(HERE / "plugin.py", folder)
    for path in (folder, folder / "steps"):
        os.chown(path, network.shared.stat().st_uid, -1)
    arguments = [*map(str, COMPARISON), "--plugin", "/run/shared/job/plugin.py"]
    return sweep, "TRACE=/run/shared/job", shlex.join(arguments)


def assert_same_verdict(out, reference):
    """The comparison in `out` has the reference's verdict, ranking, trials, winners and controls."""
    found, expected = json.loads((out / "result.json").read_text()), reference.printed()
    assert found["verdict"] == expected["verdict"] and found["ranking"] == expected["ranking"]
    found, expected = (
        {run.key: run for run in Results(folder / TASK).runs} for folder in (out, reference.out)
    )
    assert found.keys() == expected.keys()
    for key, run in expected.items():
        assert (found[key].status, found[key].steps, found[key].winner) == (run.status, run.steps, run.winner)
        # A pack that a death has split may round otherwise.
        assert found[key].test == pytest.approx(run.test, rel=1e-3)


def assert_tracked_once(sweep):
    """Each run of the sweep is one MLflow run, which has ended as the run did."""
    tracked = sweep.tracked()
    found = sorted((run.data.tags["bisweep.key"], run.data.tags["bisweep.status"]) for run in tracked)
    assert found == sorted((run.key, run.status) for run in Results(sweep.out).runs)
    assert {run.info.status for run in tracked} <= {"FINISHED", "FAILED"}


def assert_same_result(sweep, reference):
    """The same trials, winners, test scores and curves. Packs of other sizes may round otherwise."""
    found, expected = sweep.printed(), reference.printed()
    for trial, original in zip(found["trials"], expected["trials"], strict=True):
        assert trial == original | {"metrics": pytest.approx(original["metrics"])}
    winner, original = found["winners"]["noisy"], expected["winners"]["noisy"]
    assert winner["settings"] == original["settings"]
    assert winner["test"]["distance"] == pytest.approx(original["test"]["distance"])
    assert sweep.curves("distance") == {
        key: [(step, pytest.approx(value)) for step, value in curve]
        for key, curve in reference.curves("distance").items()
    }
    assert_tracked_once(sweep)
