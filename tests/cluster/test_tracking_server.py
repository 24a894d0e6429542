"""An MLflow server on PostgreSQL, which goes away in mid-sweep."""

import math
import time

import mlflow.pyfunc
import numpy
import pytest
from sklearn.datasets import load_digits

from bisweep.orchestrator import Results

from .sweeps import assert_tracked_once

STEPS = 30


@pytest.mark.endurance
@pytest.mark.parametrize("seconds", [0, 60])
def test_an_outage_loses_no_point(make_sweep, mlflow_server, monkeypatch, tmp_path, seconds):
    """The server is away for the rest of the search, and for at least `seconds`."""
    space = tmp_path / "space.toml"
    space.write_text(
        'format = 1\nmethods = ["bome"]\n[shared]\nouter_lr = [1, 10, 100]\ninner_steps = [1, 2]'
    )
    arguments = ["traced-digits", "--space", space, "--steps", STEPS, "--seeds", 1, "--no-controls"]
    arguments += ["--workers", 1, "--checkpoint-seconds", 0, "--tracking-uri", mlflow_server.url]
    sweep = make_sweep(*arguments)
    sweep.hold_at(STEPS // 2)
    sweep.start().reach(STEPS // 2)
    sweep.driver.until(lambda: any(run.data.metrics for run in sweep.tracked()))
    assert {run.info.status for run in sweep.tracked()} == {"RUNNING"}

    mlflow_server.process.destroy()
    back_at = time.monotonic() + seconds
    sweep.hold_at(math.inf)
    sweep.driver.until(lambda: all(run.status == "finished" for run in Results(sweep.out).trials))
    sweep.driver.until(lambda: time.monotonic() >= back_at)
    assert not seconds or "MLflow is not answering" in sweep.errors()
    mlflow_server.start()
    summary = sweep.finish()

    assert_tracked_once(sweep)
    results = Results(sweep.out)
    assert len(results.runs) == 6 + 1
    curves = dict(zip((run.key for run in results.runs), results.curves(results.runs), strict=True))
    assert all([step for step, _ in curve] == list(range(STEPS + 1)) for curve in curves.values())
    for name in results.trials[0].metrics:
        assert sweep.curves(name) == {
            key: [(step, figures[name]) for step, figures in curve if name in figures]
            for key, curve in curves.items()
        }
    for run in sweep.tracked():
        recorded = ["version.torch", "version.bisweep", "commit", "device", "data_checksum", "stop_reason"]
        assert all(run.data.tags[f"bisweep.{name}"] for name in recorded) and run.data.params["seed"] == "0"

    (version,) = sweep.client().search_model_versions()
    assert not (sweep.out / "artifacts").exists()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    pixels, labels = load_digits(return_X_y=True)
    for uri in (f"models:/{version.name}/{version.version}", summary["winners"]["bome"]["seeds"][0]["model"]):
        scores = mlflow.pyfunc.load_model(uri).predict(pixels.astype(numpy.float32))
        assert (scores.argmax(axis=1) == labels).mean() > 0.6
