import pytest

from bisweep import sweep
from bisweep.orchestrator.report import write
from bisweep.tasks import TASKS

NETWORKS = [name for name, task in TASKS.items() if ".networks." in task.__module__]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "figure"), [("weightnet-fashion", "weights"), ("distillation-mnist", "distilled_soba")]
)
def test_its_report_has_its_own_figure(name, figure, tiny, trained, unrendered, monkeypatch, tmp_path):
    monkeypatch.setattr(TASKS[name], "predictor", lambda *_: None)  # slow, and tested on its own
    settings = {f"task.{key}": value for key, value in tiny(name).values().items()}
    sweep(name, methods=["soba"], space="quick", steps=1, trials=1, seeds=1, settings=settings, out="swept")
    write("swept")
    assert (tmp_path / f"swept/report/figures/{figure}.png").exists()


@pytest.mark.endurance
@pytest.mark.parametrize("name", NETWORKS)
def test_the_quick_space_shows_the_effect(name, needs_data, trained):
    needs_data(TASKS[name]())
    found = sweep(name, space="quick", out="quick")
    best = min(found["winners"], key=lambda method: found["winners"][method]["metrics"]["val2_loss"])
    learned = found["winners"][best]["test"]["loss"]
    frozen = found["controls"][f"frozen_v:{best}"]["test"]["loss"]
    assert frozen["mean"] - learned["mean"] > 2 * (learned["se"] + frozen["se"])
