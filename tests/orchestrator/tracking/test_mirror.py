"""The folder's own store is written in bulk, as MLflow's client would, and nothing holds up a stop."""

import socket
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from mlflow import MlflowClient

from bisweep.orchestrator.model.run import Run, Update
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking import database, mirror, tracker
from bisweep.orchestrator.tracking.mirror import Mirror
from bisweep.orchestrator.tracking.store import Store, quiet_mlflow


@pytest.fixture
def sweep(invented):
    """The store and the ledger of twelve ended trials, and a trial in training."""
    results = invented({"a'%é": [("finished", 0.5)] * 10 + [("diverged", None), ("pruned", 0.7)]}).sweeps[0]
    with closing(Ledger(results.folder)) as ledger, quiet_mlflow():
        live = Run("search", "b", "b", {"rate": 1e-7, "kind": "x" * 7000}, provenance={"device": "cpu"})
        ledger.save([live], [Update(live.key, {}, [(0, {"val2_loss": 2.0, "acc@1": None})])])
        yield Store(results.folder, results.spec), ledger, live


def contents(store):
    """Every row of every table that mentions a run, with the run's key for its id."""
    with closing(sqlite3.connect(store.file)) as connection:
        keys = connection.execute("SELECT run_uuid, value FROM tags WHERE key = 'bisweep.key'").fetchall()
        rows = [row for row in connection.iterdump() if any(run_id in row for run_id, _ in keys)]
    text = "\n".join(rows)
    for run_id, key in keys:
        text = text.replace(run_id, key)
    return sorted(text.splitlines())


def statuses(store):
    runs = store.runs(*store.open())
    assert len({run.data.tags["bisweep.key"] for run in runs}) == len(runs)
    return sorted(run.info.status for run in runs)


def test_runs_written_in_bulk_equal_those_of_mlflows_client(sweep, monkeypatch):
    """If this fails under a new MLflow, `database.write_runs` must follow it."""
    store, ledger, live = sweep
    stores = store, replace(store, file_name="by-client.db")
    mirrors = [Mirror(store, ledger, [])]
    assert database.takes_runs(store.file)
    monkeypatch.setattr(database, "takes_runs", lambda path: False)
    mirrors.append(Mirror(stores[1], ledger, []))

    def assert_equal_after(action):
        for follower in mirrors:
            action(follower)
        assert contents(stores[0]) == contents(stores[1]) != []

    assert_equal_after(lambda follower: follower.catch_up(everything=True))
    assert_equal_after(lambda follower: follower.wind_up(lambda: True))
    live.status, live.seconds, live.metrics = "finished", 1.5, {"val2_loss": 0.1, "val2_retrained_loss": 0.2}
    ledger.save([live], [Update(live.key, {}, [(step, {"val2_loss": 1 / step}) for step in range(1, 900)])])
    ledger.flag("winner", [live], ledger.runs())
    assert_equal_after(lambda follower: follower.catch_up(everything=True))

    (tracked,) = store.runs(*store.open(), "params.method = 'b'")
    assert tracked.info.end_time - tracked.info.start_time == 1500
    assert tracked.data.metrics["val2_retrained_loss"] == 0.2


def test_a_store_with_other_columns_is_left_to_the_client(sweep):
    store, _, _ = sweep
    store.open()
    with closing(sqlite3.connect(store.file)) as connection:
        connection.execute("ALTER TABLE runs ADD COLUMN novelty TEXT")
    assert not database.takes_runs(store.file)


def test_selection_reads_each_run_once(sweep, monkeypatch):
    store, ledger, live = sweep
    follower, read, search = Mirror(store, ledger, warnings := []), [], MlflowClient.search_runs
    monkeypatch.setattr(mirror, "RUNS_PER_SEARCH", 4)
    monkeypatch.setattr(
        MlflowClient, "search_runs", lambda *given, **how: read.append(search(*given, **how)) or read[-1]
    )
    follower.catch_up(everything=True)
    assert list(follower.scores().values()) == [0.5] * 10
    live.status, live.metrics = "finished", {"val2_loss": 2.0}
    ledger.save([live])
    follower.catch_up(everything=True)
    assert list(follower.scores().values()) == [0.5] * 10 + [2.0]
    assert sum(map(len, read)) == 11 and not warnings


def test_a_stop_marks_the_running_first_and_resuming_sends_the_rest(sweep, monkeypatch):
    store, ledger, live = sweep
    monkeypatch.setattr(mirror, "RUNS_PER_TRANSACTION", 2)
    follower = Mirror(store, ledger, [])
    follower.catch_up(everything=True)
    ledger.save([replace(live, settings={"rate": rate}, status="failed") for rate in range(5)])
    follower.wind_up(iter([True, False]).__next__)
    assert statuses(store) == ["FAILED"] * 2 + ["FINISHED"] * 11 + ["KILLED"]
    tracker.Tracker(store, ledger).flush()
    assert statuses(store) == ["FAILED"] * 6 + ["FINISHED"] * 11 + ["KILLED"]


def test_a_server_that_hangs_does_not_hold_up_a_stop(sweep, monkeypatch):
    store, ledger, _ = sweep
    monkeypatch.setattr(tracker, "CLOSING_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        uri = f"http://127.0.0.1:{mute.getsockname()[1]}"
        following = tracker.Tracker(Store(store.folder, replace(store.spec, tracking_uri=uri), uri), ledger)
        following.start()
        with mute.accept()[0]:
            following.close()
            waiting = [thread for thread in threading.enumerate() if thread.name == "tracker"]
            assert waiting and all(thread.daemon for thread in waiting) and not following.trouble
    for thread in waiting:
        thread.join()
