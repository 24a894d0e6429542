import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
from optuna.storages import InMemoryStorage

from bisweep.methods import METHODS
from bisweep.orchestrator import Results
from bisweep.orchestrator.execution import cluster, tune_runner
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.planning import plugins
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.search import rounds
from bisweep.orchestrator.search.study import quiet_optuna
from bisweep.orchestrator.tracking.store import Store
from bisweep.orchestrator.training.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training.jobs import work
from bisweep.orchestrator.training.loop import Setup
from bisweep.orchestrator.training.packing import Packer, Placement
from bisweep.tasks import TASKS

BISWEEP = [sys.executable, "-m", "bisweep"]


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


def drain(queue, setup, log, order=0, stop_after=None):
    """Does Tune's part. `order` picks the next job from those waiting."""
    waiting, done = [], 0
    while not queue.finished and done != stop_after:
        waiting += iter(queue.take, None)
        log.append(job := waiting.pop(order))
        queue.record(job, [update for news in work(job, setup) for update in news])
        queue.complete(job)
        done += 1


@pytest.fixture
def searched(tmp_path):
    """Runs a plan's searches in this process, and returns the ledger. `stop_after` jobs it stops."""

    def search(plan, name="sweep", slots=2, order=0, stop_after=None, log=None, **options):
        (tmp_path / name).mkdir(exist_ok=True)
        ledger, journal = Ledger(tmp_path / name), InMemoryStorage()
        checkpoints = Checkpoints(*open_storage(str(tmp_path / name)))
        packer = Packer(plan.task, plan.kinds(), Placement("cpu", slots, 2**32))
        stages = [rounds.search(plan, group, ledger, journal, Options(**options)) for group in plan.spaces]
        with quiet_optuna():
            queue = JobQueue(iter([stages]), ledger, packer, checkpoints, plan.task.criterion)
            setup = Setup(plan.task, plan.kinds(), plan.budget, checkpoints=checkpoints)
            drain(queue, setup, [] if log is None else log, order, stop_after)
        return ledger

    return search


@pytest.fixture
def registries(tmp_path):
    """What a test registers, and the plugins that it loads, are forgotten after it."""
    plugins.load_plugins()
    before = [(each, dict(each)) for each in (METHODS, TASKS, plugins._loaded)]
    path = list(sys.path)
    yield
    for each, entries in before:
        each.clear()
        each.update(entries)
    sys.path[:] = path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def trained(monkeypatch, tmp_path, shared_migrations, registries):
    """Whole sweeps run in this process, in a new folder, with all but Ray. Returns the list of their jobs."""
    jobs = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "connected", lambda options: nullcontext({}))
    monkeypatch.setattr(cluster, "find_placement", lambda *_: Placement("cpu", 1, 2**32))
    monkeypatch.setattr(tune_runner, "run_jobs", lambda queue, setup, *_: drain(queue, setup, jobs))
    return jobs


@pytest.fixture(scope="session")
def tracked():
    """A sweep folder's MLflow client, and its runs."""

    def read(folder):
        results = Results(folder)
        client, experiment = Store(results.folder, results.manifest).open()
        return client, client.search_runs([experiment])

    return read
