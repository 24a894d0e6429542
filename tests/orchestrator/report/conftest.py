import csv
from contextlib import closing

import pytest

from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.planning.budget import Budget
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.manifest import RESULT, Manifest, write_json, write_manifest
from bisweep.orchestrator.record.outline import Group, Outline
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import Run, Update
from bisweep.orchestrator.report.data import Contest
from bisweep.orchestrator.search import rounds
from bisweep.orchestrator.search.selection import leaders, select
from bisweep.orchestrator.search.study import open_journal, quiet_optuna
from bisweep.orchestrator.training.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training.jobs import work
from bisweep.orchestrator.training.loop import Setup
from bisweep.orchestrator.training.packing import Packer, Placement
from bisweep.search_spaces import Choices


def begin(out, outline, name, command):
    out.mkdir(parents=True)
    write_manifest(out, Manifest(name, outline, "", None, command, id="0" * 32))
    return closing(Ledger(out))


def sweep_in_process(out, task, **given):
    options = Options(**given)
    plan = make_plan(task, options)
    plan.task.prepare()

    def phases():
        journal = open_journal(out)
        yield [rounds.search(plan, group, ledger, journal, options) for group in plan.spaces]
        finished = [run for run in ledger.runs() if run.status == "finished"]
        winners = select(
            finished, {run.key: run.metrics[plan.task.criterion] for run in finished}, plan.outline
        )
        ledger.mark_winners(winners)
        yield [rounds.finals(plan, [*winners.values()], ledger)]

    with begin(out, plan.outline, out.name, None) as ledger, quiet_optuna():
        checkpoints = Checkpoints(*open_storage(str(out / "storage")))
        setup = Setup(plan.task, plan.kinds(), plan.budget, checkpoints=checkpoints)
        packer = Packer(plan.task, plan.kinds(), Placement("cpu", 1, 2**32))
        queue = JobQueue(phases(), ledger, packer, checkpoints, plan.task.criterion)
        while job := queue.take():
            queue.record(job, [update for news in work(job, setup) for update in news])
            queue.complete(job)
    write_json(out / RESULT, {})
    return Contest([Results(out)])


@pytest.fixture(scope="session")
def swept():
    """A real sweep in this process, without Ray or MLflow."""
    return sweep_in_process


@pytest.fixture
def invented(tmp_path):
    """A sweep with given outcomes, so that each expected figure can be worked out by hand.

    `trials` gives each method's (status, last loss) at rates 1, 2, …; `accuracies` gives each winner's and
    control's test accuracy by seed, with None for a seed that diverged. Other keywords are the outline's.
    """

    def add(ledger, run, status, loss):
        run.status, run.steps, run.metrics = status, 10, {"val2_loss": loss, "oracle_cost": 20.0}
        run.metrics |= {} if run.role == "search" else {"seconds": 1.0}
        start = dict.fromkeys(run.metrics, 0.0) | {"val2_loss": 2.0}
        ledger.save([run], [Update(run.key, {}, [(0, start), (10, run.metrics)])])

    def build(
        trials, accuracies=None, *, name="invented", folder="", complete=True, frozen_loss=1.5, **given
    ):
        accuracies = accuracies or {}
        trials = trials or {name: [("finished", 0.5)] for name in accuracies}
        groups = {
            method: Group(method, {"rate": Choices(tuple(range(1, len(ends) + 1)))}, len(ends))
            for method, ends in trials.items()
        }
        fields = {"task": "t", "task_settings": {}, "criterion": "val2_loss", "maximise": False, "space": "s"}
        fields |= {"budget": Budget.parse("10 steps"), "search": "grid", "trials": None, "prune": False}
        fields |= {"by": None, "seeds": max(map(len, accuracies.values()), default=0), "controls": True}
        outline = Outline(groups=groups, **fields | given)
        out = tmp_path / (folder or outline.task)
        with begin(out, outline, name, "bisweep sweep t --name '<i>'") as ledger:
            for method, ends in trials.items():
                for rate, (status, loss) in enumerate(ends, start=1):
                    add(ledger, Run("search", method, method, {"rate": rate}), status, loss)
            best = leaders(ledger.runs(), "val2_loss", False) if complete else {}
            ledger.mark_winners(best)
            for group, scores in accuracies.items():
                method = group.removeprefix("frozen_v:")
                role, frozen = "final" if group in trials else "control", method != group
                settings = best[method].settings if method in best else {}
                loss = best[group].metrics["val2_loss"] if group in best else frozen_loss
                for seed, score in enumerate(scores):
                    test = {} if score is None else {"accuracy": score}
                    run = Run(role, group, method, settings, seed, frozen, test=test)
                    add(ledger, run, "finished" if test else "diverged", loss if test else None)
        if complete:
            write_json(out / RESULT, {})
        return Contest([Results(out)])

    return build


@pytest.fixture(scope="session")
def records():
    """The rows of a table's CSV file."""
    return lambda table: list(csv.DictReader(table.csv().splitlines()))
