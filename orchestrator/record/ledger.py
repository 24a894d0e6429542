"""The record of a sweep: every run and every point of its curves, in one SQLite file.

MLflow and the Optuna studies are both derived from it, so neither can lose anything by being away.
"""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

from bisweep.errors import SweepStopped
from bisweep.orchestrator.record.trial import Run, Update

FILE = "ledger.db"

_SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (key TEXT PRIMARY KEY, run TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS points (
    key TEXT, step INTEGER, milliseconds INTEGER, figures TEXT, PRIMARY KEY (key, step)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS models (key TEXT PRIMARY KEY, pickle BLOB NOT NULL);
"""


class Ledger:
    """The scheduler changes the `Run` objects and saves them; the tracker's thread reads what was saved."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
        with self._transaction() as database:
            database.executescript(_SCHEMA)
            rows = database.execute("SELECT key, run FROM runs ORDER BY rowid")
            self._runs = {key: Run(**json.loads(text)) for key, text in rows}
        self._revisions = {key: run.revision for key, run in self._runs.items()}

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def runs(self) -> list[Run]:
        """In the order of their proposal."""
        return list(self._runs.values())

    def __getitem__(self, key: str) -> Run:
        return self._runs[key]

    def add(self, runs: Sequence[Run]) -> list[Run]:
        """Record those that are new, and return the ledger's own object for each."""
        self.save([run for run in runs if run.key not in self._runs])
        return [self._runs[run.key] for run in runs]

    def save(self, runs: Sequence[Run], updates: Sequence[Update] = ()) -> None:
        """All or nothing. A point keeps its first time, which is how MLflow knows one sent twice."""
        now = time.time_ns() // 1_000_000
        with self._transaction() as database:
            for run in runs:
                run.revision += 1
                text = json.dumps({each.name: getattr(run, each.name) for each in fields(run)})
                database.execute(
                    "INSERT INTO runs VALUES (?1, ?2) ON CONFLICT DO UPDATE SET run = ?2", (run.key, text)
                )
            for update in updates:
                points = [(update.key, step, now, json.dumps(figures)) for step, figures in update.points]
                database.executemany("INSERT OR IGNORE INTO points VALUES (?, ?, ?, ?)", points)
                if update.model:
                    database.execute("REPLACE INTO models VALUES (?, ?)", (update.key, update.model))
        self._runs.update({run.key: run for run in runs})
        self._revisions.update({run.key: run.revision for run in runs})

    def revisions(self) -> dict[str, int]:
        return self._revisions.copy()

    def saved(self, key: str) -> Run:
        """A copy, as last saved."""
        with self._transaction() as database:
            return Run(
                **json.loads(database.execute("SELECT run FROM runs WHERE key = ?", (key,)).fetchone()[0])
            )

    def points(self, key: str, after: int = -1) -> list[tuple[int, int, dict[str, float | None]]]:
        """(step, time in milliseconds, figures), in order."""
        query = "SELECT step, milliseconds, figures FROM points WHERE key = ? AND step > ? ORDER BY step"
        with self._transaction() as database:
            return [
                (step, when, json.loads(text)) for step, when, text in database.execute(query, (key, after))
            ]

    def model(self, key: str) -> bytes | None:
        """A model that MLflow has yet to receive."""
        with self._transaction() as database:
            row = database.execute("SELECT pickle FROM models WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def drop_model(self, key: str) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM models WHERE key = ?", (key,))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connection:
                yield self._connection
        except sqlite3.DatabaseError as error:
            raise SweepStopped(f"cannot use {self.path}: {error}") from error
