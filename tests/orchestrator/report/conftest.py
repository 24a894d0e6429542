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
