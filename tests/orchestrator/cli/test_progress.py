import shutil
from unittest.mock import Mock

import pytest

from bisweep.orchestrator.commands import progress
from bisweep.orchestrator.commands.progress import Progress
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.search.strategies import strategy_for
from bisweep.orchestrator.store.folder import read_spec
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking.mirror import Mirror
from bisweep.orchestrator.tracking.store import Store


def test_a_streams_final_runs_count_for_their_greater_length(tmp_path):
    settings = {"task.tasks": 18, "task.validation_tasks": 3}
    plan = make_plan("continual-pmnist", Options(methods=["itd"], seeds=2, settings=settings))
    ledger = Ledger(tmp_path)
    (trial,) = ledger.add(strategy_for(plan, "itd").propose([]))
    trial.status, trial.progress, trial.seconds, trial.metrics = "finished", 1.0, 100.0, {"val2_acc": 0.8}
    ledger.save([trial])
    share, line = Progress(plan, ledger, Mock(delay=lambda: None)).status()
    assert share == pytest.approx(3 / (3 + 2 * 18), rel=0.01)
    assert "1/1 trials" in line
    assert "itd 0.8" in line


def test_the_work_left_holds_the_controls_and_what_runs_alone_cost_beyond_a_packs_share(tmp_path):
    options = Options(methods=["soba"], trials=4, searches=2, seeds=3, cost=20)
    plan, ledger = make_plan("cleaning-digits", options, comparing=True), Ledger(tmp_path)
    for search in range(2):
        for trial in (pack := ledger.add(strategy_for(plan, "soba", search).propose([]))):
            trial.status, trial.progress, trial.seconds = "finished", 1.0, 1000.0 + search
            trial.metrics = {plan.spec.criterion.name: 1.0}
        ledger.save(pack)
    share, _ = Progress(plan, ledger, Mock(delay=lambda: None)).status()
    confirming, final, controls = 2 * 2, 2 + 3, 3 * 3 + 2
    alone = confirming + final + controls * progress.CONTROL_RUNS + 2 * progress.BLACK_BOX_RUNS
    assert share == pytest.approx(8 / (8 + alone * 4**progress.ALONE_POWER), rel=0.01)


@pytest.mark.parametrize(("per_run", "shown"), [(0.0, "0:00:30"), (2.0, "0:02:20")])
def test_the_time_left_is_that_of_training_or_of_mlflow_whichever_is_longer(
    tmp_path, monkeypatch, per_run, shown
):
    settings = {
        "outer_lr": [0.01 * number for number in range(1, 71)],
        "eta": 0.5,
        "inner_steps": 1,
        "momentum": 0,
    }
    plan = make_plan("toy-coreset", Options(methods=["bome"], space="quick", seeds=0, settings=settings))
    ledger, clock = Ledger(tmp_path), Mock()
    monkeypatch.setattr(progress, "time", clock)
    tracker = Mock(delay=lambda: None, trouble=None, seconds_to_store=lambda more: (40 + more) * per_run)
    display, trials = Progress(plan, ledger, tracker), ledger.add(strategy_for(plan, "bome").propose([]))
    for ended in (10, 40):  # one trial a second, of which MLflow has none
        for trial in trials[:ended]:
            trial.status, trial.progress, trial.seconds = "finished", 1.0, 0.5
        clock.monotonic.return_value = ended
        line = display.status()[1]
    assert f"40/70 trials | about {shown} left" in line
    for trial in trials:
        trial.status, trial.progress = "finished", 1.0
    resumed = Progress(plan, ledger, tracker).status()[1]
    assert f"about {'0:01:20' if per_run else '0:00:00'} left" in resumed
    tracker.trouble = "it is away"
    assert "time left unknown" in display.status()[1]


def test_the_backlog_counts_ended_runs_until_mlflow_has_them(digits_sweep, tmp_path):
    folder = shutil.copytree(digits_sweep.out, tmp_path / "copy")
    ledger = Ledger(folder)
    mirror = Mirror(Store(folder, read_spec(folder)), ledger, [])
    assert mirror.backlog() == 0
    changed = [run for run in ledger.runs() if run.role == "search"][:3]
    changed[0].status = "unfinished"
    ledger.save(changed)
    assert mirror.backlog() == 2
    mirror.catch_up(everything=True)
    assert mirror.backlog() == 0
