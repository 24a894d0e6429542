import csv
from contextlib import closing

import pytest
import torch

from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.record import manifest as folders
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import Run, Update
from bisweep.orchestrator.report.data import Findings
from bisweep.orchestrator.search import rounds as protocol
from bisweep.orchestrator.search.selection import leaders
from bisweep.orchestrator.training.loop import Conditions, Row, Training


def begin(out, plan, name, command):
    out.mkdir()
    folders.write_manifest(out, folders.Manifest(name, plan, "", None, command, id="0" * 32))
    return closing(Ledger(out))


def end(out):
    folders.write_json(out / folders.RESULT, {})
    return Findings(Results(out))


def sweep_in_process(out, task, **options):
    plan = make_plan(task, Options(prune=False, **options))
    conditions = Conditions(plan.task, plan.budget, torch.device("cpu"))

    def train(stage):
        for run in (run for request in stage for run in request.due):
            row = Row(run, plan.kinds()[run.method].create(run.settings))
            updates = [update for news in Training(conditions, [row]).train() for update in news]
            for update in updates:
                update.apply(run)
            ledger.save([run], updates)

    with begin(out, plan.written(), out.name, None) as ledger:
        for group in plan.groups:
            train(protocol.search(plan, group, ledger))
        best = leaders(ledger.runs(), plan.task.criterion, plan.task.maximise).values()
        for run in best:
            run.winner = True
        ledger.save(best)
        train(protocol.finals(plan, best, ledger))
    return end(out)


@pytest.fixture(scope="session")
def trained():
    """A real sweep, unpruned, in this process: without Ray or MLflow."""
    return sweep_in_process


@pytest.fixture
def invented(tmp_path):
    """A sweep with given outcomes, so that each expected figure can be worked out by hand.

    `trials` gives each method's (status, last loss) at rates 1, 2, …; `accuracies` gives each winner's and
    control's test accuracy by seed, with None for a seed that diverged.
    """

    def add(ledger, run, status, loss):
        run.status, run.steps, run.metrics = status, 10, {"val2_loss": loss, "oracle_cost": 20.0}
        run.metrics |= {} if run.role == "search" else {"seconds": 1.0}
        start = dict.fromkeys(run.metrics, 0.0) | {"val2_loss": 2.0}
        ledger.save([run], [Update(run.key, {}, [(0, start), (10, run.metrics)])])
        return run

    def build(trials, accuracies=None, *, name="invented", search="grid", complete=True, frozen_loss=1.5):
        accuracies, out = accuracies or {}, tmp_path / "invented"
        groups = {
            method: {"method": method, "axes": {"rate": list(range(1, len(ends) + 1))}, "trials": len(ends)}
            for method, ends in trials.items()
        }
        plan = {"task": "t", "task_settings": {}, "criterion": "val2_loss", "maximise": False, "space": "s"}
        plan |= {"groups": groups, "budget": "10 steps", "search": search, "trials": None, "prune": False}
        plan |= {"by": None, "seeds": max(map(len, accuracies.values()), default=0), "controls": True}
        with begin(out, plan, name, "bisweep sweep t --name '<i>'") as ledger:
            for method, ends in trials.items():
                for rate, (status, loss) in enumerate(ends, start=1):
                    add(ledger, Run("search", method, method, {"rate": rate}), status, loss)
            best = leaders(ledger.runs(), "val2_loss", False) if complete else {}
            for run in best.values():
                run.winner = True
            ledger.save(best.values())
            for group, scores in accuracies.items():
                method = group.removeprefix("frozen_v:")
                role, frozen = "final" if group in trials else "control", method != group
                settings = best[method].settings if method in best else {}
                loss = best[group].metrics["val2_loss"] if group in best else frozen_loss
                for seed, score in enumerate(scores):
                    test = {} if score is None else {"accuracy": score}
                    run = Run(role, group, method, settings, seed, frozen, test=test)
                    add(ledger, run, "finished" if test else "diverged", loss if test else None)
        return end(out) if complete else Findings(Results(out))

    return build


@pytest.fixture(scope="session")
def records():
    """The rows of a table's CSV file."""
    return lambda table: list(csv.DictReader(table.csv().splitlines()))
