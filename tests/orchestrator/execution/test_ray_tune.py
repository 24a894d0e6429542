import pickle
from io import StringIO
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.tune.experiment import Trial

from bisweep.orchestrator.execution import ray_tune
from bisweep.orchestrator.execution.ray_tune import _NewestFirst, _Stopper, _Trials, _UsersCallbacks
from bisweep.orchestrator.execution.ray_worker import Message, PackTrainable

JOB = SimpleNamespace(runs=[SimpleNamespace(method="bome", role="search")], until=1.0)


def stops(trials, name, message=None):
    return _Stopper(trials)(name, {"message": pickle.dumps(message)})


def started(names, waiting=0):
    trials = _Trials(Mock(finished=False, waiting=waiting, take=lambda: JOB), None, print)
    for name in names:
        trials.suggest(name)
        assert not stops(trials, name, Message())
    return trials


@pytest.mark.parametrize("waiting", [0, 1])
def test_a_worker_is_freed_by_the_result_that_ends_its_job_if_another_waits(waiting):
    trials = started("a", waiting)
    assert stops(trials, "a", Message(job_done=True)) == bool(waiting)
    trials.queue.complete.assert_called_once_with(JOB)


def test_a_new_job_frees_one_idle_worker_and_another_only_if_that_did_not_suit(monkeypatch):
    trials = started("abcd")
    assert not any(stops(trials, name, Message(job_done=True)) for name in "abcd")
    trials.suggest("e")
    assert [stops(trials, name) for name in "abcd"] == [True, False, False, False]
    stops(trials, "e", Message())
    trials.suggest("f")
    assert [stops(trials, name) for name in "bcd"] == [True, False, False]
    monkeypatch.setattr(ray_tune, "HANDOVER_SECONDS", 0)
    assert stops(trials, "c")


def test_a_users_callback_hears_nothing_of_a_worker_that_idles():
    worker = SimpleNamespace(
        _messages=iter([Message()]), _output=StringIO(), _metrics={}, _shown={}, _best=dict
    )
    callback = Mock()
    for _ in range(3):
        _UsersCallbacks([callback]).on_trial_result(result=PackTrainable.step(worker))
    callback.on_trial_result.assert_called_once()


def test_a_free_worker_leaves_older_trials_to_the_processes_that_are_starting():
    statuses = (Trial.TERMINATED, Trial.PENDING, Trial.PENDING, Trial.RUNNING)
    trials = [SimpleNamespace(status=status) for status in statuses]
    assert _NewestFirst().choose_trial_to_run(Mock(get_trials=lambda: trials)) is trials[2]
