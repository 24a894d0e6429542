"""`trainable` under a user's own Tune experiment, and `finish` after it."""

import pytest
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from bisweep.errors import UsageError
from bisweep.orchestrator import Results, finish, run, sweep, trainable

pytestmark = pytest.mark.usefixtures("shared_ray")


def test_tune_run_gives_what_run_does_and_finish_makes_a_sweep_folder(tmp_path, trained):
    space = {"outer_lr": tune.grid_search([10.0, 100.0]), "theta_lr": tune.grid_search([1e30, 0.01])}
    how = {"metric": "val2_loss", "mode": "min", "reuse_actors": True, "max_concurrent_trials": 1}
    train = trainable("cleaning-digits", "bome", steps=5)
    analysis = tune.run(train, config=space, storage_path=str(tmp_path), verbose=0, **how)
    assert analysis.best_config == {"outer_lr": 100.0, "theta_lr": 0.01}
    alone = run("cleaning-digits", "bome", analysis.best_config, steps=5)
    assert analysis.best_result["val2_loss"] == pytest.approx(alone["metrics"]["val2_loss"], rel=1e-4)

    with pytest.raises(UsageError, match="takes no steps"):
        finish(analysis, steps=3)
    result = finish(analysis, out="theirs", seeds=1)
    assert sorted(trial["status"] for trial in result["trials"]) == ["diverged"] * 2 + ["finished"] * 2
    assert result["winners"]["bome"]["settings"] == alone["settings"]
    assert result["winners"]["bome"]["test"]["accuracy"]["n"] == 1 and "frozen_v:bome" in result["controls"]
    assert len(Results("theirs").study("bome").trials) == 4
    assert {made.role for job in trained for made in job.runs} == {"final", "control"}


@pytest.mark.slow
def test_under_pbt_a_trial_goes_on_from_its_checkpoint(tmp_path, trained):
    class Watch(tune.Callback):
        """Tune's own result files can lose lines at a pause."""

        def on_trial_result(self, iteration, trials, trial, result, **info):
            steps.setdefault(trial.trial_id, []).append(result["step"])

    steps = {}
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=3,
        hyperparam_mutations={"outer_lr": tune.uniform(200, 300)},
        resample_probability=1,
        synch=True,
    )
    grid = tune.Tuner(
        trainable("cleaning-digits", "bome", steps=9),
        param_space={"outer_lr": tune.grid_search([1.0, 10.0])},
        tune_config=tune.TuneConfig(metric="val2_loss", mode="min", scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0, callbacks=[Watch()]),
    ).fit()
    assert list(steps.values()) == [[*range(1, 10), 9]] * 2
    finished = finish(grid, out="theirs", seeds=0)
    assert any(trial["settings"]["outer_lr"] >= 200 for trial in finished["trials"])
    was_changed = finished["winners"]["bome"]["settings"]["outer_lr"] >= 200
    assert any("changed the winner's settings" in warning for warning in finished["warnings"]) == was_changed


def test_a_callback_sees_each_pack_as_a_trial(tmp_path):
    class Watch(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            seen.append([trial.last_result[name] for name in ("method", "size", "rung", "distance")])

    seen, settings = [], {"outer_lr": [0.01, 0.1], "inner_lr": 0.1, "momentum": 0, "inner_steps": 1}
    asked = {"methods": ["itd"], "space": "quick", "steps": 3, "seeds": 0, "workers": 1}
    result = sweep("toy-coreset", settings=settings, out=tmp_path / "out", callbacks=[Watch()], **asked)
    assert seen == [["itd", 2, 1.0, result["winners"]["itd"]["metrics"]["distance"]]]
