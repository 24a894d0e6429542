import json
import subprocess
import sys

import pytest
from optuna.storages import InMemoryStorage

from bisweep.orchestrator import Results
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.search import rounds
from bisweep.orchestrator.search.study import quiet_optuna
from bisweep.orchestrator.tracking.store import Store
from bisweep.orchestrator.training.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training.loop import Setup
from bisweep.orchestrator.training.packing import Packer, Placement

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


@pytest.fixture
def searched(tmp_path, drain):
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


@pytest.fixture(scope="session")
def tracked():
    """A sweep folder's MLflow client, and its runs."""

    def read(folder):
        results = Results(folder)
        client, experiment = Store(results.folder, results.manifest).open()
        return client, client.search_runs([experiment])

    return read
