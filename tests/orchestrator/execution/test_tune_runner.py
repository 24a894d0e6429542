import pickle
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from bisweep.orchestrator.execution.tune_runner import _Stopper, _Trials
from bisweep.orchestrator.execution.worker import Message


@pytest.mark.parametrize("has_waiting", [True, False])
def test_a_worker_is_freed_by_the_result_that_ends_its_job_if_another_waits(has_waiting):
    job = SimpleNamespace(runs=[SimpleNamespace(method="bome", role="search")], until=1.0)
    queue = Mock(finished=False, has_waiting=has_waiting, take=lambda: job)
    trials = _Trials(queue, None, print)
    trials.suggest("first")

    stops = [
        _Stopper(trials)("first", {"message": pickle.dumps(message)})
        for message in (Message(), Message(job_done=True))
    ]

    assert stops == [False, has_waiting]
    queue.complete.assert_called_once_with(job)
