"""Copies the ledger's runs into MLflow, each exactly once however often the copying is cut short.

A run is found by its `bisweep.key` tag. Its `bisweep.revision` tag, written last, says how much has arrived.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from statistics import fmean

from mlflow.entities import Metric, Param, RunTag
from mlflow.entities import Run as TrackedRun

from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking import database
from bisweep.orchestrator.tracking.outputs import Outputs
from bisweep.orchestrator.tracking.records import Record, metric_name, record_of
from bisweep.orchestrator.tracking.store import Store

#: MLflow takes 1000 entries a request, of which parameters and tags need their part.
METRICS_PER_REQUEST = 800
#: How many runs the folder's own store takes in one transaction, and how many a server is sent side by side.
RUNS_PER_TRANSACTION, RUNS_AT_ONCE = 200, 4
#: SQLite takes 999 values in a query.
RUNS_PER_SEARCH = 500
#: A run in training is sent this often, and first after so long that a short run is sent only once.
LIVE_SECONDS, FIRST_SECONDS = 20.0, 5.0
_REVISION = "bisweep.revision"


@dataclass
class _Copy:
    run_id: str
    start: int
    status: str = ""
    revision: int = 0
    model: str | None = None
    last_step: int = -1


class Mirror:
    def __init__(self, store: Store, ledger: Ledger, warnings: list[str]) -> None:
        self._store, self._ledger, self._warnings = store, ledger, warnings
        self._client, self._experiment = store.open()
        self._outputs = Outputs(store, self._client, self._experiment, ledger, warnings)
        self._in_bulk = store.is_local and database.takes_runs(store.file)
        self._at_once = RUNS_AT_ONCE if store.uri.startswith("http") else 1
        self._due: dict[str, float] = {}
        self._scores: dict[str, float] = {}
        #: What each of the latest runs, and of the latest sets of outputs, took to send.
        self._run_seconds, self._output_seconds = deque([0.0], 400), deque([0.0], 10)
        self._copies: dict[str, _Copy] = {}
        for tracked in sorted(store.runs(self._client, self._experiment), key=_revision, reverse=True):
            tags, info = tracked.data.tags, tracked.info
            model = tags.get("bisweep.model")
            copy = _Copy(info.run_id, info.start_time, info.status, _revision(tracked), model)
            if self._copies.setdefault(tags["bisweep.key"], copy) is not copy:
                self._client.delete_run(info.run_id)  # from a request that timed out, yet arrived

    def catch_up(self, everything: bool, goes_on: Callable[[], bool] = lambda: True) -> None:
        """Send what has changed, while `goes_on`. Short of `everything`, runs in training wait their turn."""
        now = time.monotonic()
        keys = [
            run.key
            for run in self._changed()
            if everything
            or run.status != "unfinished"
            or now > self._due.setdefault(run.key, now + FIRST_SECONDS)
        ]
        self._send_all(keys, goes_on, is_live=True)

    def wind_up(self, goes_on: Callable[[], bool]) -> None:
        """Mark the runs in training as interrupted, and then send the others, but no model."""
        running = [key for key, copy in self._copies.items() if copy.status == "RUNNING"]
        keys = [key for key in running if key in self._ledger.revisions()]
        self._send_all([*dict.fromkeys(keys + [run.key for run in self._changed()])], goes_on, is_live=False)

    def seconds_to_store(self, more_runs: float) -> float:
        """How long the runs that MLflow lacks will take, and so many more, at the latest pace."""
        outputs = sum(map(_has_outputs, self._changed())) * fmean(self._output_seconds.copy())
        return outputs + (self.backlog() + more_runs) * fmean(self._run_seconds.copy())

    def backlog(self) -> int:
        """How many runs have ended and are still to be sent."""
        return sum(run.status != "unfinished" for run in self._changed())

    def scores(self) -> dict[str, float]:
        """The criterion of each candidate for selection, as MLflow has it, checked against the ledger."""
        criterion = self._store.spec.criterion
        runs = [run for run in self._ledger.runs() if run.status == "finished" and not run.sees_test]
        unread = {self._copies[run.key].run_id: run for run in runs if run.key not in self._scores}
        ids, tracked = list(unread), {}
        for first in range(0, len(ids), RUNS_PER_SEARCH):
            wanted = ", ".join(map(repr, ids[first : first + RUNS_PER_SEARCH]))
            for found in self._store.runs(self._client, self._experiment, f"run_id IN ({wanted})"):
                tracked[found.info.run_id] = found.data.metrics.get(metric_name(criterion.name), math.nan)
        wrong = 0
        for run_id, run in unread.items():
            # Some stores keep a metric in single precision.
            agrees = math.isclose(tracked.get(run_id, math.nan), criterion.of(run), rel_tol=1e-6)
            self._scores[run.key] = tracked[run_id] if agrees else criterion.of(run)
            wrong += not agrees
            if run_id not in tracked:
                del self._copies[run.key]  # so that it is sent again
        if wrong:
            self._warnings.append(
                f"{wrong} runs were deleted or changed in MLflow during the sweep; "
                "selection used the ledger's record of them"
            )
        return {run.key: self._scores[run.key] for run in runs}

    def models(self) -> dict[str, str]:
        return {key: copy.model for key, copy in self._copies.items() if copy.model}

    def _changed(self) -> list[Run]:
        """The runs that have begun, and of which MLflow lacks the latest."""
        changed = (
            self._ledger[key]
            for key, revision in self._ledger.revisions().items()
            if not (copy := self._copies.get(key)) or copy.revision != revision
        )
        return [run for run in changed if run.status != "unfinished" or run.provenance]

    def _send_all(self, keys: list[str], goes_on: Callable[[], bool], is_live: bool) -> None:
        numbers = {key: number for number, key in enumerate(self._ledger.revisions())} if keys else {}
        size = RUNS_PER_TRANSACTION if self._in_bulk else self._at_once
        for first in range(0, len(keys), size):
            if not goes_on():
                return
            started = time.monotonic()
            runs = [self._ledger.saved(key) for key in keys[first : first + size]]
            records = [self._record(run, numbers[run.key], is_live) for run in runs]
            if self._in_bulk:
                database.write_runs(self._store.file, self._experiment, self._store.artifacts, records)
            else:
                with ThreadPool(size) as pool:  # whose threads, unlike an executor's, hold up no exit
                    pool.map(self._request, records)
            for run, record in zip(runs, records, strict=True):
                copy = self._copies.setdefault(run.key, _Copy(record.run_id or "", record.start))
                copy.status, copy.revision = record.status, int(record.tags[_REVISION])
                copy.last_step = record.metrics[-1].step if record.metrics else copy.last_step
                self._due[run.key] = started + LIVE_SECONDS
            self._run_seconds += [(time.monotonic() - started) / len(runs)] * len(runs)
            for run in filter(_has_outputs, runs):
                if is_live and goes_on():
                    self._send_outputs(run, self._copies[run.key])

    def _record(self, run: Run, number: int, is_live: bool) -> Record:
        record = record_of(run, self._store.spec, self._ledger.points(run.key), number, is_live)
        record.tags[_REVISION] = str(run.revision - _has_outputs(run))  # which follow
        if copy := self._copies.get(run.key):
            record.run_id, record.start = copy.run_id, copy.start
            record.parameters = {} if copy.revision else record.parameters  # MLflow lets none change
            # The last point again, since scores may have joined it.
            record.metrics = [point for point in record.metrics if point.step >= copy.last_step]
        return record

    def _request(self, record: Record) -> None:
        """Send a record through MLflow's client, which takes three requests for a new run."""
        tags, client = record.tags.copy(), self._client
        if not record.run_id:
            last = {_REVISION: tags.pop(_REVISION)}
            created = client.create_run(self._experiment, record.start, tags, record.name)
            record.run_id, tags = created.info.run_id, last
        metrics = [Metric(*point) for point in record.metrics]
        while len(metrics) > METRICS_PER_REQUEST:
            client.log_batch(record.run_id, metrics[:METRICS_PER_REQUEST])
            metrics = metrics[METRICS_PER_REQUEST:]
        if record.end is None:
            client.update_run(record.run_id, record.status)
        else:
            client.set_terminated(record.run_id, record.status, record.end)
        parameters = [Param(*entry) for entry in record.parameters.items()]
        client.log_batch(record.run_id, metrics, parameters, [RunTag(*tag) for tag in tags.items()])

    def _send_outputs(self, run: Run, copy: _Copy) -> None:
        started = time.monotonic()
        try:
            copy.model = self._outputs.send(run, copy.run_id, copy.model)
        except Exception as error:
            self._client.get_run(copy.run_id)  # raises if the whole server is away
            self._warnings.append(
                f"MLflow takes no artifacts ({self._store.explain(error)}); the same command tries again"
            )
        else:
            self._client.set_tag(copy.run_id, _REVISION, run.revision)
        copy.revision = run.revision
        self._output_seconds.append(time.monotonic() - started)


def _revision(tracked: TrackedRun) -> int:
    return int(tracked.data.tags.get(_REVISION, 0))


def _has_outputs(run: Run) -> bool:
    return run.is_showcase and run.status == "finished"
