import csv

import pytest

from bisweep.orchestrator import Results
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan


@pytest.fixture(scope="session")
def swept(carried_out):
    """A real sweep in this process, without Ray or MLflow."""

    def sweep(out, task, comparing=False, **given):
        carried_out(make_plan(task, Options(**given), comparing=comparing), out, slots=1).close()
        return TaskComparison([Results(out)])

    return sweep


@pytest.fixture(scope="session")
def records():
    """The rows of a table's CSV file."""
    return lambda table: list(csv.DictReader(table.csv().splitlines()))


@pytest.fixture
def hostile(invented):
    """A sweep whose names would be code in each format, if they were not escaped."""
    names = ["=A1+<b>&_5%$\\x$", "[η]#{~}|^--", "_../../up", "_../../UP", "</script><img src=x>%{y}"]
    trials = {name: [("finished", 0.5 + index)] for index, name in enumerate(names)}
    trials[names[0]].append(("finished", 0.7))
    scores = {name: [0.9 - index / 5, 0.91 - index / 4.9] for index, name in enumerate(names)}
    return invented(trials, scores, name="</title><script>$x").sweeps[0]
