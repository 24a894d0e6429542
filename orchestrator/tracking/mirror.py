"""Copies the ledger's runs into MLflow, each exactly once however often the copying is cut short.

A run is found by its `bisweep.key` tag. Its `bisweep.revision` tag, written last, says how much has arrived.
"""

import json
import math
import shutil
import statistics
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow.entities import Metric, Param, RunTag

from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.store.learned import VARIABLES, discard_model, learned_path, own_model
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking.models import log_model, save_model
from bisweep.orchestrator.tracking.store import Store, metric_name
from bisweep.search_spaces.axes import is_varied
from bisweep.search_spaces.method_space import short

#: MLflow takes 1000 entries a request, of which parameters and tags need their part.
METRICS_PER_BATCH = 800
LONGEST_TAG = 5000
#: The artifact with a winner's v and θ.
LEARNED = "learned.pt"
#: A run in training is sent this often. Each request costs tens of milliseconds that training could use.
LIVE_SECONDS = 20.0
#: It is first sent after this long, so that a short run is sent only once.
FIRST_SECONDS = 5.0
_STATUSES = {"unfinished": "RUNNING", "finished": "FINISHED", "pruned": "FINISHED"}


@dataclass
class _Copy:
    run_id: str
    status: str = "RUNNING"
    revision: int = 0
    model: str | None = None
    last_step: int = -1
    sent_at: float = 0.0


class Mirror:
    def __init__(self, store: Store, ledger: Ledger, warnings: list[str]) -> None:
        self._store = store
        self._spec = store.spec
        self._numbers: dict[str, int] = {}
        self._first_due: dict[str, float] = {}
        self._durations: deque[float] = deque(maxlen=200)
        self._ledger = ledger
        self._warnings = warnings
        self._client, self._experiment = store.open()
        self._copies: dict[str, _Copy] = {}
        for tracked in self._store.runs(self._client, self._experiment):
            tags, info = tracked.data.tags, tracked.info
            if tags["bisweep.key"] in self._copies:  # a request that timed out, yet arrived
                self._client.delete_run(info.run_id)
            else:
                revision = int(tags.get("bisweep.revision", 0))
                self._copies[tags["bisweep.key"]] = _Copy(
                    info.run_id, info.status, revision, tags.get("bisweep.model")
                )

    def catch_up(self, everything: bool) -> None:
        for number, (key, revision) in enumerate(self._ledger.revisions().items()):
            self._numbers[key] = number
            copy, run = self._copies.get(key), self._ledger[key]
            if copy and copy.revision == revision:
                continue
            is_live = run.status == "unfinished"
            if is_live and not run.provenance:  # not started
                continue
            due = (
                copy.sent_at + LIVE_SECONDS
                if copy
                else self._first_due.setdefault(key, time.monotonic() + FIRST_SECONDS)
            )
            if everything or not is_live or time.monotonic() > due:
                started = time.monotonic()
                self._send(self._ledger.saved(key))
                self._durations.append(time.monotonic() - started)

    def seconds_per_run(self) -> float:
        """What sending a run has lately taken."""
        return statistics.median(self._durations.copy() or [0.0])

    def backlog(self) -> int:
        """How many runs have ended and are still to be sent."""
        sent = {key: copy.revision for key, copy in self._copies.copy().items()}
        return sum(
            sent.get(key) != revision and self._ledger[key].status != "unfinished"
            for key, revision in self._ledger.revisions().items()
        )

    def scores(self) -> dict[str, float]:
        """The criterion of each candidate for selection, as MLflow has it, checked against the ledger."""
        criterion = self._spec.criterion
        runs = [run for run in self._ledger.runs() if run.status == "finished" and not run.sees_test]
        recorded = {run.key: criterion.of(run) for run in runs}
        tracked = {
            run.data.tags["bisweep.key"]: run.data.metrics.get(metric_name(criterion.name))
            for run in self._store.runs(self._client, self._experiment)
        }
        # Some stores keep a metric in single precision.
        wrong = [
            key
            for key, value in recorded.items()
            if not math.isclose(tracked.get(key) or 0.0, value, rel_tol=1e-6) or key not in tracked
        ]
        if wrong:
            self._warnings.append(
                f"{len(wrong)} runs were deleted or changed in MLflow during the sweep; "
                "selection used the ledger's record of them"
            )
        for key in set(wrong) - tracked.keys():
            self._copies.pop(key, None)  # so that it is sent again
        return recorded | {key: tracked[key] or 0.0 for key in recorded.keys() - set(wrong)}

    def models(self) -> dict[str, str]:
        return {key: copy.model for key, copy in self._copies.items() if copy.model}

    def stop_running(self) -> None:
        for copy in self._copies.values():
            if copy.status == "RUNNING":
                self._client.set_tag(copy.run_id, "bisweep.status", "interrupted")
                self._client.set_terminated(copy.run_id, "KILLED")

    def _send(self, run: Run) -> None:
        tags = self._tags(run)
        if run.key not in self._copies:
            created = self._client.create_run(self._experiment, tags=tags, run_name=self._name(run))
            self._copies[run.key], tags = _Copy(created.info.run_id), {}
        copy = self._copies[run.key]

        points = self._ledger.points(run.key, after=copy.last_step)
        metrics = [
            _metric(name, value, when, step) for step, when, row in points for name, value in row.items()
        ]
        if last_point := (points or self._ledger.points(run.key))[-1:]:
            # The scores on test, and those of a retrained θ, are on no curve.
            ((step, when, figures),) = last_point
            ends = run.metrics | {f"test_{name}": value for name, value in run.test.items()}
            metrics += [
                _metric(name, value, when, step) for name, value in ends.items() if name not in figures
            ]
        while len(metrics) > METRICS_PER_BATCH:
            self._client.log_batch(copy.run_id, metrics[:METRICS_PER_BATCH])
            metrics = metrics[METRICS_PER_BATCH:]

        arrived = run.revision
        if run.is_showcase and run.status == "finished":
            try:
                self._send_outputs(run, copy)
            except Exception as error:
                self._client.get_run(copy.run_id)  # raises if the whole server is away
                self._warnings.append(
                    f"MLflow takes no artifacts ({self._store.explain(error)}); the same command tries again"
                )
                arrived -= 1
        if (status := _STATUSES.get(run.status, "FAILED")) != copy.status:
            if status == "RUNNING":
                self._client.update_run(copy.run_id, status)
            else:
                self._client.set_terminated(copy.run_id, status)
        last = [RunTag(*tag) for tag in (tags | {"bisweep.revision": str(arrived)}).items()]
        self._client.log_batch(copy.run_id, metrics, [] if copy.revision else self._parameters(run), last)
        copy.status, copy.revision, copy.sent_at = status, run.revision, time.monotonic()
        copy.last_step = points[-1][0] if points else copy.last_step

    def _send_outputs(self, run: Run, copy: _Copy) -> None:
        if run.details:
            self._client.log_dict(copy.run_id, run.details, "details.json")
        if (variables := learned_path(self._store.folder, run.key, VARIABLES)).exists():
            with TemporaryDirectory() as folder:
                self._client.log_artifact(copy.run_id, shutil.copy(variables, Path(folder) / LEARNED))
        if run.role == "final":
            self._send_model(run, copy)

    def _send_model(self, run: Run, copy: _Copy) -> None:
        pickled, earlier = own_model(self._store.folder, run.key), self._ledger.logged_model(run.key)
        if not copy.model and (pickled or earlier):
            with TemporaryDirectory() as temporary:
                # If MLflow's database was lost, the files of the model that it had may still be there.
                folder = Path(temporary) if pickled else self._store.model_folder(earlier or "")
                if save_model(pickled, folder, self._warnings) if pickled else (folder / "MLmodel").exists():
                    name = f"{self._spec.experiment} {run.group}"
                    copy.model = log_model(
                        self._client, self._store, self._experiment, copy.run_id, folder, name
                    )
                    self._client.set_tag(copy.run_id, "bisweep.model", copy.model)
                elif not pickled:
                    self._warnings.append(
                        f"the model of {run.group} on seed {run.seed} is lost: {folder} is gone"
                    )
        if copy.model or pickled:
            self._ledger.note_logged_model(run.key, copy.model or "")
            discard_model(self._store.folder, run.key)

    def _name(self, run: Run) -> str:
        if run.scores_a_search:
            return f"{run.group} best of search {run.search}"
        if run.sees_test:
            return f"{run.group} {'winner' if run.role == 'final' else 'control'}, seed {run.seed}"
        group = self._spec.groups.get(run.group)
        varied = [name for name, axis in group.axes.items() if is_varied(axis)] if group else run.settings
        shown = [f"{name}={short(run.settings[name], 3)}" for name in varied if name in run.settings]
        return " ".join([run.group, *([f"seed {run.seed}"] if run.role == "confirm" else []), *shown])[:250]

    def _parameters(self, run: Run) -> list[Param]:
        task = {f"task.{name}": value for name, value in self._spec.task_settings.items()}
        values = {**run.settings, **task, "method": run.method, "seed": run.seed}
        return [Param(name, str(value)) for name, value in values.items()]

    def _tags(self, run: Run) -> dict[str, str]:
        tags = {
            "key": run.key,
            "task": self._spec.task,
            "method": run.method,
            "group": run.group,
            "role": run.role,
            "status": "running" if run.status == "unfinished" else run.status,
            "winner": str(run.winner).lower(),
            "search": "none" if run.search is None else str(run.search),
            "stop_reason": run.stop_reason[:LONGEST_TAG],
            "error": run.error[-LONGEST_TAG:],
            "superseded": str(run.superseded).lower(),
            **run.provenance,
        }
        # From these, a damaged ledger is rebuilt.
        whole = json.dumps(
            run.to_json() | {"details": {}, "optuna_attrs": {}, "error": run.error[-500:]},
            separators=(",", ":"),
        )
        if len(whole) <= LONGEST_TAG:
            tags |= {"run": whole, "number": str(self._numbers[run.key])}
        return {f"bisweep.{name}": value for name, value in tags.items()}


def _metric(name: str, value: float | None, milliseconds: int, step: int) -> Metric:
    # NaN rather than infinity, which MLflow would turn into a finite number.
    return Metric(metric_name(name), math.nan if value is None else value, milliseconds, step)
