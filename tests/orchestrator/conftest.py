import json
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from bisweep.orchestrator import Results
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.searches import in_doubt
from bisweep.orchestrator.execution.local import LocalExecutor
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.model.budget import Budget
from bisweep.orchestrator.model.criterion import Criterion
from bisweep.orchestrator.model.run import START, Run, Update, finite
from bisweep.orchestrator.model.spec import Group, Look, SweepSpec
from bisweep.orchestrator.search.protocol import Protocol, setup_for
from bisweep.orchestrator.search.selection import leaders
from bisweep.orchestrator.search.study import quiet_optuna
from bisweep.orchestrator.store.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.store.folder import RESULT, write_json, write_spec
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking.store import Store
from bisweep.orchestrator.training.packing import Packer, Placement
from bisweep.search_spaces.axes import Choices

BISWEEP = [sys.executable, "-m", "bisweep"]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


@pytest.fixture(scope="session")
def bisweep():
    """Runs the command line in a process of its own. With --json, the result has `.json`."""

    def call(*arguments, expect=0, **keywords):
        arguments = list(map(str, arguments))
        result = subprocess.run(
            [*BISWEEP, *arguments], capture_output=True, text=True, timeout=900, **keywords
        )
        assert result.returncode == expect, result.stderr
        if "--json" in arguments and result.stdout:
            result.json = json.loads(result.stdout, parse_constant=refuse_constant)
        return result

    return call


@pytest.fixture(scope="session")
def digits_sweep(bisweep, tmp_path_factory):
    """One real, finished sweep that tests share, and must not change: copy its folder first."""
    out = tmp_path_factory.mktemp("sweeps") / "a b%&_ü"
    arguments = ["sweep", "cleaning-digits", "--space", "quick", "--methods", "bome,itd", "--seeds", 2]
    arguments += ["--set", "eta=0.5", "--steps", 30, "--prune", "--name", "=a<b> & 5%_'c'", "--json"]
    result = bisweep(*arguments, "--out", out)
    result.out, result.arguments = out, arguments
    return result


@pytest.fixture(scope="session")
def reported(command, digits_sweep, tmp_path_factory):
    """A copy of that sweep, with its report."""
    out = shutil.copytree(digits_sweep.out, tmp_path_factory.mktemp("reported") / digits_sweep.out.name)
    result = command("report", out, "--json")
    assert "warning" not in result.stderr
    assert result.json["files"][0] == str(out / "report" / "index.html")
    return out


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1900, "height": 1200})
    page.set_default_timeout(120_000)
    page.fetched = []
    page.on("request", lambda request: page.fetched.append(request.url))
    yield page
    page.close()


def run_plan(plan, folder, slots=2, order=0, stop_after=None, log=None):
    """Runs a plan in this process with no MLflow, and returns its ledger.

    `order` picks the next job from those that wait, and it stops after `stop_after` jobs.
    """
    folder.mkdir(parents=True, exist_ok=True)
    plan.task.prepare()
    write_spec(folder, spec := plan.spec)
    ledger, checkpoints = Ledger(folder), Checkpoints(*open_storage(str(folder / "storage")))
    protocol = Protocol(
        plan,
        ledger,
        lambda: {run.key: spec.criterion.of(run) for run in ledger.runs() if run.status == "finished"},
        lambda counts: in_doubt(spec, ledger.runs(), counts),
        lambda: None,
    )
    setup = setup_for(plan, checkpoints)
    waiting, log = [], [] if log is None else log
    with quiet_optuna():
        queue = JobQueue(protocol.phases(), ledger, checkpoints, spec.criterion)
        queue.start(Packer(plan.task, setup.kinds, plan.budget, Placement("cpu", slots, 2**32)))
        while not queue.finished and len(log) != stop_after:
            waiting += iter(queue.take, None)
            log.append(waiting.pop(order))
            LocalExecutor(plan.options).run_job(log[-1], queue, setup)
    if queue.finished:
        write_json(folder / RESULT, {})
    return ledger


@pytest.fixture(scope="session")
def carried_out():
    return run_plan


@pytest.fixture
def searched(tmp_path):
    """Runs a plan's searches, with test left closed, and returns the ledger."""

    def search(plan, name="sweep", **how):
        plan.spec.seeds = 0
        return run_plan(plan, tmp_path / name, **how)

    return search


@pytest.fixture(scope="session")
def tracked():
    """A sweep folder's MLflow client, and its runs."""

    def read(folder):
        results = Results(folder)
        client, experiment = Store(results.folder, results.spec).open()
        return client, client.search_runs([experiment])

    return read


def begin(out, groups, **given):
    fields = {
        "task": "t",
        "task_settings": {},
        "criterion": Criterion("val2_loss"),
        "space": "s",
        "search": "grid",
    }
    fields |= {
        "budget": Budget(10),
        "id": "0" * 32,
        "command": "bisweep sweep t --name '<i>'",
        "name": "invented",
    }
    out.mkdir(parents=True)
    write_spec(out, SweepSpec(groups=groups, **fields | given))
    return closing(Ledger(out))


def add(ledger, run, status, loss):
    run.status, run.steps, run.start = status, 10, 2.0
    run.metrics |= {"val2_loss": loss, "oracle_cost": 20.0} | (
        {} if run.role == "search" else {"seconds": 1.0}
    )
    start = dict.fromkeys(run.metrics, 0.0) | {"val2_loss": 2.0}
    ledger.save([run], [Update(run.key, {}, [(0, start), (10, run.metrics)])])


@pytest.fixture
def invented(tmp_path):
    """A sweep of one search with given outcomes, so that each expected figure can be worked out by hand.

    `trials` gives each method's (status, last loss) at rates 1, 2, …; `accuracies` gives each winner's and
    control's test accuracy by seed, with None for a seed that diverged. Other keywords are the spec's.
    """

    def build(trials, accuracies=None, *, folder="", complete=True, frozen_loss=1.5, **given):
        accuracies = accuracies or {}
        trials = trials or {name: [("finished", 0.5)] for name in accuracies}
        groups = {
            method: Group(method, {"rate": Choices(tuple(range(1, len(ends) + 1)))}, len(ends))
            for method, ends in trials.items()
        }
        out = tmp_path / (folder or given.get("task", "t"))
        with begin(out, groups, seeds=max(map(len, accuracies.values()), default=0), **given) as ledger:
            for method, ends in trials.items():
                for rate, (status, loss) in enumerate(ends, start=1):
                    add(ledger, Run("search", method, method, {"rate": rate}), status, loss)
            best = leaders(ledger.runs(), Criterion("val2_loss")) if complete else {}
            ledger.flag("winner", best.values(), ledger.runs())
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
        return TaskComparison([Results(out)])

    return build


@pytest.fixture
def repeated(tmp_path):
    """A comparison of repeated searches with given outcomes.

    `losses` gives each method's retrained test loss by search, with None for a search that found nothing,
    whose starting point scores 2. `own` gives own test losses, and `controls` each control's by seed.
    """

    def build(losses, own=(), controls=(), *, folder="", **given):
        groups = {
            name: Group(name, {"rate": Choices((1,))}, 1, searches=len(x)) for name, x in losses.items()
        }
        given = {"looks": (Look(min(map(len, losses.values())), 0.05),), "seeds": 1} | given
        out, criterion = tmp_path / (folder or given.get("task", "t")), Criterion("val2_loss", retrained=True)
        with begin(out, groups, criterion=criterion, **given) as ledger:
            for name, scores in losses.items():
                first = next((search for search, loss in enumerate(scores) if loss), None)
                for search, loss in enumerate(scores):
                    trial = Run(
                        "search", name, name, {"rate": 1}, search, search=search, winner=search == first
                    )
                    trial.best_of_search, trial.metrics = bool(loss), {"val2_retrained_loss": 0.5}
                    add(ledger, trial, "finished" if loss else "diverged", 0.5)
                    test = {
                        "retrained_loss": finite(loss or 2.0),
                        "loss": dict(own).get(name, finite(loss or 2.0)),
                    }
                    if not loss:
                        add(ledger, Run("control", START, START, {}, search, test=test), "finished", 2.0)
                        continue
                    add(ledger, trial.again("final", search, search=search, test=test), "finished", 0.5)
                    if trial.winner:
                        add(ledger, trial.again("final", 0, winner=True, test=test), "finished", 0.5)
            for name, scores in dict(controls).items():
                key = "retrained_loss" if name in ("frozen_v", "black_box") else "loss"
                for seed, loss in enumerate(scores):
                    add(ledger, Run("control", name, name, {}, seed, test={key: loss}), "finished", 1.0)
        write_json(out / RESULT, {})
        return TaskComparison([Results(out)])

    return build
