"""A damaged database is rebuilt from the other, and what users do in MLflow cannot change a winner."""

import os
from pathlib import Path

import mlflow
import optuna
import pytest
import torch

from bisweep.orchestrator import Results, sweep
from bisweep.orchestrator.tracking.tracker import Tracker

DAMAGES = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "removed": Path.unlink,
}


def run(task="cleaning-digits", **options):
    settings = {"outer_lr": [0.01, 0.1], "momentum": 0, "eta": 0.5, "inner_steps": 1}
    asked = {"methods": ["bome"], "space": "quick", "steps": 3, "seeds": 1, "controls": False, "out": "out"}
    return sweep(task, **asked | {"settings": settings} | options)


def scores(result):
    return result["trials"], result["winners"]["bome"]["test"]


@pytest.mark.parametrize("file", ["mlflow.db", "ledger.db"])
def test_a_damaged_database_is_set_aside_and_rebuilt(trained, tracked, monkeypatch, file):
    first = run()
    curves = Results("out").curves(Results("out").runs)
    trained.clear()
    for name, damage in DAMAGES.items():
        damage(Path("out", file))
        again = run()
        assert scores(again) == scores(first) and not trained, name
        assert Results("out").curves(Results("out").runs) == curves
        assert sum(f"{file} could not be read" in warning for warning in again["warnings"]) == 1
        assert len(tracked("out")[1]) == 3
        assert again["winners"]["bome"]["seeds"][0]["model"], again["warnings"]
        with monkeypatch.context() as loading:
            loading.setenv("MLFLOW_TRACKING_URI", again["tracking_uri"])
            model = mlflow.pytorch.load_model(again["winners"]["bome"]["seeds"][0]["model"])
        assert model(torch.zeros(2, 64)).shape == (2, 10)
    assert [path.name for path in Path("out").glob("*damaged*")] == [f"{file}.damaged-1"]


def test_with_both_gone_it_says_that_the_runs_are_lost_and_makes_them_again(trained, command):
    first = run("toy-coreset")
    for file in ("mlflow.db", "ledger.db"):
        DAMAGES["emptied"](Path("out", file))
    assert "ledger.db: it is empty" in command("report", "out", expect=2).stderr
    assert Path("out/result.json").exists()
    again = run("toy-coreset")
    assert scores(again) == scores(first)
    assert any("Its runs are lost" in warning for warning in again["warnings"])


def test_deleting_the_best_run_in_mlflow_does_not_change_the_winner(trained, tracked, monkeypatch):
    scores_of = Tracker.scores

    def delete_first(tracker):
        tracker.flush()
        client, runs = tracked("out")
        client.delete_run(min(runs, key=lambda run: run.data.metrics["distance"]).info.run_id)
        return scores_of(tracker)

    monkeypatch.setattr(Tracker, "scores", delete_first)
    result = run("toy-coreset", seeds=0)
    best = min(result["trials"], key=lambda trial: trial["metrics"]["distance"])
    assert result["winners"]["bome"]["settings"] == best["settings"]
    assert any("deleted or changed in MLflow" in warning for warning in result["warnings"])
    assert len(tracked("out")[1]) == 2


def test_what_a_killed_command_left_is_cleared_and_optunas_log_level_is_kept(trained):
    run("toy-coreset", seeds=0)
    sound = sorted(Path("out").iterdir())
    for name in ("result.json.partial", "mlflow.db.partial", "sweep.lock", "optuna.log.lock"):
        Path("out", name).touch()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    run("toy-coreset", seeds=0)
    assert sorted(Path("out").iterdir()) == sound
    assert optuna.logging.get_verbosity() == optuna.logging.WARNING
