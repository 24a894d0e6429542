"""Whole sweeps, through real Ray, Optuna and MLflow."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import pytest
import torch
from sklearn.datasets import load_digits

from bisweep.orchestrator import Results

EXAMPLES = Path(__file__).parents[2] / "examples"


def tracked(folder):
    from bisweep.orchestrator.tracking.store import Store

    store = Store(folder, Results(folder).manifest)
    client, experiment = store.open()
    return store, client, client.search_runs([experiment])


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
            each for each in result["trials"] if (each["method"], each["status"]) == (method, "finished")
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


def test_it_announces_itself_and_does_not_flood(digits_sweep):
    lines = digits_sweep.stderr.splitlines()
    assert "20 configurations" in lines[0]
    assert not [line for line in lines if "ray" in line.lower().split() or "INFO" in line]


def test_mlflow_has_one_run_a_trial_and_test_figures_only_after_selection(digits_sweep):
    _, client, runs = tracked(digits_sweep.out)
    by_role = {
        role: [run for run in runs if run.data.tags["bisweep.role"] == role]
        for role in ("search", "final", "control")
    }
    assert [len(each) for each in by_role.values()] == [20, 4, 10]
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
    digits_sweep, bisweep, tmp_path, monkeypatch
):
    moved = tmp_path / "moved"
    shutil.copytree(digits_sweep.out, moved)
    again = bisweep(*digits_sweep.arguments, "--out", moved).json
    for key in ("trials", "winners", "controls", "training_seconds"):
        assert again[key] == digits_sweep.json[key]

    store, client, runs = tracked(moved)
    assert len(runs) == 34
    assert all(run.info.artifact_uri.startswith(moved.as_uri()) for run in runs)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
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


def test_plugins_crashes_divergence_and_a_missing_test_split(bisweep, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    arguments = ["sweep", "no-test", "--plugin", "mine.py", "--plugin", EXAMPLES / "new_method.py", "--json"]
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
    runs = tracked(tmp_path / "out")[2]
    assert sorted(run.data.tags["bisweep.status"] for run in runs) == sorted([*statuses, "failed"])

    (tmp_path / "mine.py").write_text(PLUGIN.replace("== 50", "== 51"))
    assert "the code that defines" in bisweep(*arguments, cwd=tmp_path, expect=2).stderr


def test_an_installed_package_adds_its_methods_through_an_entry_point(bisweep, tmp_path):
    (tmp_path / "theirs.py").write_text(PLUGIN)
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text("[bisweep.plugins]\ntheirs = theirs\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert (
        bisweep("run", "no-test", "=fussy<&_%", "--steps", 2, "--json", env=environment).json["status"]
        == "finished"
    )


OWN_TUNE = """
import json, sys
import ray
from ray import tune
from bisweep.orchestrator import run, trainable

ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=2**27)
space = {"outer_lr": tune.grid_search([10.0, 100.0]), "theta_lr": tune.grid_search([1e30, 0.01])}
storage = {"storage_path": sys.argv[1]}
train = trainable("cleaning-digits", "bome", steps=20)
analysis = tune.run(train, config=space, metric="val2_loss", mode="min", reuse_actors=True, **storage)
tuner = tune.Tuner(train, param_space=analysis.best_config, run_config=tune.RunConfig(**storage))
found = {
    "best": analysis.best_config,
    "losses": [analysis.best_result["val2_loss"], tuner.fit()[0].metrics["val2_loss"]],
    "alone": run("cleaning-digits", "bome", analysis.best_config, steps=20)["metrics"]["val2_loss"],
}
open(sys.argv[1] + "/found.json", "w").write(json.dumps(found))
"""


def test_a_users_own_tune_run_and_tuner(tmp_path):
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = subprocess.run(
        [sys.executable, "-c", OWN_TUNE, tmp_path], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["best"] == {"outer_lr": 100.0, "theta_lr": 0.01}
    assert found["losses"] == pytest.approx([found["alone"]] * 2, rel=1e-4)
