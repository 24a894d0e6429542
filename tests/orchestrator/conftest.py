import json
import subprocess
import sys

import optuna
import pytest
import torch

from bisweep.orchestrator.execution.queue import Dispatcher
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.search import rounds as protocol
from bisweep.orchestrator.training.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training.jobs import work
from bisweep.orchestrator.training.loop import Conditions
from bisweep.orchestrator.training.packing import Packer, Placement

BISWEEP = [sys.executable, "-m", "bisweep.orchestrator"]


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
def searched(tmp_path):
    """Runs a plan's searches in this process, as Tune would, and returns the ledger.

    `order` picks the next job from those waiting; `stop_after` jobs it stops, as a kill would.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def search(plan, name="sweep", slots=2, order=0, stop_after=None, log=None):
        (tmp_path / name).mkdir(exist_ok=True)
        ledger = Ledger(tmp_path / name)
        checkpoints = Checkpoints(*open_storage(str(tmp_path / name)))
        packer = Packer(plan.task, plan.kinds(), Placement("cpu", slots, 2**32))
        phases = iter([[protocol.search(plan, group, ledger) for group in plan.groups]])
        dispatcher = Dispatcher(phases, ledger, packer, checkpoints, plan.task.criterion)
        conditions = Conditions(plan.task, plan.budget, torch.device("cpu"), checkpoints)
        waiting, done = [], 0
        while not dispatcher.finished and done != stop_after:
            waiting += iter(dispatcher.take, None)
            ticket = waiting.pop(order)
            if log is not None:
                log.append(ticket.job)
            dispatcher.record(
                ticket, [update for news in work(ticket.job, conditions, plan.kinds()) for update in news]
            )
            dispatcher.complete(ticket)
            done += 1
        return ledger

    return search
