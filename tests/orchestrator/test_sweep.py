"""Whole sweeps, through real Ray, Optuna and MLflow."""

import json
import os
import shutil
from pathlib import Path

import mlflow
import pytest
import torch
from sklearn.datasets import load_digits

from bisweep.orchestrator import Results
from bisweep.tasks import TASKS, Pack

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_each_winner_is_its_methods_best_finished_trial(digits_sweep):
    result = digits_sweep.json
    assert (result["task"], result["criterion"], len(result["trials"])) == (
        "cleaning-digits",
        "val2_loss",
        20,
    )
    assert {trial["status"] for trial in result["trials"]} == {"finished", "pruned"}
    assert "test" not in json.dumps(result["trials"])
    for method, winner in result["winners"].items():
        finished = [
            trial for trial in result["trials"] if (trial["method"], trial["status"]) == (method, "finished")
        ]
        best = min(finished, key=lambda trial: trial["metrics"]["val2_loss"])
        assert (winner["settings"], winner["metrics"]) == (best["settings"], best["metrics"])
        first, second = (seed["test"]["accuracy"] for seed in winner["seeds"])
        expected = {"mean": (first + second) / 2, "se": abs(first - second) / 2, "n": 2}
        assert winner["test"]["accuracy"] == pytest.approx(expected)
        assert (
            result["controls"][f"frozen_v:{method}"]["test"]["loss"]["mean"] > winner["test"]["loss"]["mean"]
        )
    assert {"no_cleaning", "validation_only", "clean_labels"} <= result["controls"].keys()


def test_what_a_winner_learned_loads_from_the_folder_and_from_mlflow(digits_sweep, tracked, tmp_path):
    learned = Results(digits_sweep.out).learned("bome", seed=1)
    alone = TASKS["cleaning-digits"]()
    learner = alone.learner(
        Pack([alone.configure("bome", digits_sweep.json["winners"]["bome"]["settings"])], 1)
    )
    for _ in range(30):
        learner.advance()
    torch.testing.assert_close(learned, learner.learned(0))
    assert learned["v"].std() > 0

    client, runs = tracked(digits_sweep.out)
    (final,) = [run for run in runs if run.info.run_name == "bome winner, seed 1"]
    stored = torch.load(client.download_artifacts(final.info.run_id, "learned.pt", tmp_path))
    torch.testing.assert_close({name: stored[name] for name in learned}, learned)


def test_it_leaves_no_litter(digits_sweep):
    files = [path for path in digits_sweep.out.rglob("*") if path.is_file()]
    assert [path for path in files if not path.stat().st_size or path.suffix in (".partial", ".lock")] == []


def test_it_announces_itself_and_does_not_flood(digits_sweep):
    lines = digits_sweep.stderr.splitlines()
    assert "20 configurations" in lines[0]
    assert not [line for line in lines if "ray" in line.lower().split() or "INFO" in line]


def test_mlflow_has_one_run_a_trial_and_test_figures_only_after_selection(digits_sweep, tracked):
    client, runs = tracked(digits_sweep.out)
    by_role = {
        role: [run for run in runs if run.data.tags["bisweep.role"] == role]
        for role in ("search", "final", "control")
    }
    assert [len(runs) for runs in by_role.values()] == [20, 4, 10]
    for run in runs:
        tags = run.data.tags
        assert run.info.status == "FINISHED"
        assert any(name.startswith("test") for name in run.data.metrics) == (tags["bisweep.role"] != "search")
        assert all(
            tags[f"bisweep.{name}"]
            for name in ("commit", "device", "data_checksum", "version.torch", "stop_reason")
        )

    winner = digits_sweep.json["winners"]["bome"]
    (chosen,) = [
        run
        for run in by_role["search"]
        if (run.data.tags["bisweep.winner"], run.data.params["method"]) == ("true", "bome")
    ]
    assert {
        name: str(value) for name, value in winner["settings"].items()
    }.items() <= chosen.data.params.items()
    curve = client.get_metric_history(chosen.info.run_id, "val2_loss")
    assert sorted(point.step for point in curve) == list(range(31))
    assert chosen.data.metrics["val2_loss"] == winner["metrics"]["val2_loss"]


def test_a_moved_folder_resumes_with_no_work_and_its_models_predict(
    digits_sweep, command, tmp_path, monkeypatch, tracked
):
    moved = tmp_path / "moved"
    shutil.copytree(digits_sweep.out, moved)
    again = command(*digits_sweep.arguments, "--out", moved).json
    for key in ("trials", "winners", "controls", "training_seconds"):
        assert again[key] == digits_sweep.json[key]

    client, runs = tracked(moved)
    assert len(runs) == 34
    assert all(run.info.artifact_uri.startswith(moved.as_uri()) for run in runs)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    versions = client.search_model_versions()
    assert len(versions) == 4
    pixels, labels = load_digits(return_X_y=True)
    for uri in (again["winners"]["bome"]["seeds"][0]["model"], f"models:/{versions[0].name}/1"):
        logits = mlflow.pytorch.load_model(uri)(torch.tensor(pixels, dtype=torch.float32))
        assert (logits.argmax(dim=1).numpy() == labels).mean() > 0.8


PLUGIN = """
from dataclasses import dataclass
from bisweep.methods import METHODS
from bisweep.tasks import TASKS, DataError

@METHODS.register("=fussy<&_%")
@dataclass(frozen=True)
class Fussy(METHODS["bome"]):
    def step(self, problem, state):
        print("chatter")
        if (self.outer_lr == 50).any():
            raise ZeroDivisionError("not fifty")
        return super().step(problem, state).logged(**{"rate@1 (x)": self.outer_lr})

@METHODS.register("wild")
@dataclass(frozen=True)
class Wild(METHODS["bome"]):
    def step(self, problem, state):
        return state.update(theta=state.theta / 0)

@TASKS.register("no-test")
@dataclass(frozen=True)
class NoTest(TASKS["cleaning-digits"]):
    def test_split(self):
        raise DataError("the test split is gone")
"""

HELPER = """
import warnings

def chat():
    print("chatter")
    warnings.warn("from the helper beside it")
"""


def test_plugins_crashes_divergence_and_a_missing_test_split(bisweep, tmp_path, tracked):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mine.py").write_text(
        "import helper" + PLUGIN.replace('print("chatter")', "helper.chat()")
    )
    (tmp_path / "code/helper.py").write_text(HELPER)
    arguments = [
        "sweep",
        "no-test",
        "--plugin",
        "code/mine.py",
        "--plugin",
        EXAMPLES / "new_method.py",
        "--json",
    ]
    arguments += [
        "--methods",
        "=fussy<&_%,wild",
        "--set",
        "momentum=0",
        "--steps",
        5,
        "--seeds",
        1,
        "--no-controls",
    ]
    arguments += ["--space", "quick", "--out", "out"]
    result = bisweep(*arguments, cwd=tmp_path, expect=1)
    statuses = [trial["status"] for trial in result.json["trials"]]
    assert statuses == ["finished", "failed", "finished", "finished", "finished"] + ["diverged"] * 5
    assert "ZeroDivisionError: not fifty" in result.stderr and "the test split is gone" in result.stderr
    assert result.json["winners"]["wild"] is None
    assert result.json["winners"]["=fussy<&_%"]["settings"]["outer_lr"] == 1000
    assert result.json["winners"]["=fussy<&_%"]["test"] == {}
    runs = tracked(tmp_path / "out")[1]
    assert sorted(run.data.tags["bisweep.status"] for run in runs) == sorted([*statuses, "failed"])
    assert "chatter" in result.stderr and "from the helper beside it" in result.stderr
    assert (tmp_path / "out/output.log").read_text().count("chatter") >= 10


@pytest.mark.slow
def test_an_installed_package_adds_its_methods_through_an_entry_point(bisweep, tmp_path):
    (tmp_path / "theirs.py").write_text(PLUGIN)
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text("[bisweep.plugins]\ntheirs = theirs\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.getenv("PYTHONPATH", "")])}
    assert (
        bisweep("run", "no-test", "=fussy<&_%", "--steps", 2, "--json", env=environment).json["status"]
        == "finished"
    )
