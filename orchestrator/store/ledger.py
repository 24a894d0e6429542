"""The record of a sweep: every run and every point of its curves, in one SQLite file.

It is written first. MLflow and the Optuna studies follow it, so neither can lose anything by being away.
"""

import json
import re
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bisweep.errors import SweepStopped, UsageError
from bisweep.orchestrator.model.run import Run, Update

FILE = "ledger.db"

#: A step, its time in milliseconds, and its figures.
TimedPoint = tuple[int, int, dict[str, float | None]]

_SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (key TEXT PRIMARY KEY, run TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS points (
    key TEXT, step INTEGER, milliseconds INTEGER, figures TEXT, PRIMARY KEY (key, step)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS logged (key TEXT PRIMARY KEY, uri TEXT NOT NULL);
"""


class Ledger:
    """Holds every run, in memory too.

    The queue changes the `Run` objects and saves them; the tracker's thread reads what was saved.
    """

    def __init__(self, folder: Path, *, writing: bool = True, with_runs: bool = True) -> None:
        self.folder, self.path = folder, folder / FILE
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
        with self._transaction() as database:
            database.executescript(_SCHEMA if writing else "")
            rows = database.execute("SELECT * FROM runs ORDER BY rowid").fetchall() if with_runs else []
        self._runs = {key: _read(key, text) for key, text in rows}
        self._revisions = {key: run.revision for key, run in self._runs.items()}
        self._by_identity: dict[str, Run] = {}

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def runs(self) -> list[Run]:
        """The runs that no edit has superseded, in the order of their proposal."""
        return [run for run in self.every_run() if not run.superseded]

    def every_run(self) -> list[Run]:
        return list(self._runs.values())

    def trials(self, group: str, search: int) -> list[Run]:
        """The trials of one search."""
        return [
            run for run in self.runs() if run.search == search and run.group == group and run.role == "search"
        ]

    def __getitem__(self, key: str) -> Run:
        return self._runs[key]

    def add(self, runs: Sequence[Run]) -> list[Run]:
        """Record those that are new, and return the ledger's own object for each."""
        # Made late, since a sweep that goes on first completes the settings of its stored runs.
        self._by_identity = self._by_identity or {run.identity(): run for run in self.runs()}
        identities = [run.identity() for run in runs]
        new = {name: run for name, run in zip(identities, runs, strict=True) if name not in self._by_identity}
        self.save(list(new.values()))
        self._by_identity |= new
        return [self._by_identity[name] for name in identities]

    def flag(self, name: str, chosen: Iterable[Run], among: Iterable[Run]) -> None:
        """Set the field `name` in the `chosen` runs, and clear it in the others."""
        keys = {run.key for run in chosen}
        changed = [run for run in among if getattr(run, name) != (run.key in keys)]
        for run in changed:
            setattr(run, name, run.key in keys)
        self.save(changed)

    def save(self, runs: Sequence[Run], updates: Sequence[Update] = ()) -> None:
        """Write the runs and the updates' points, all or nothing.

        A point keeps its first time, which is how MLflow knows one sent twice.
        """
        if not runs:
            return
        now = time.time_ns() // 1_000_000
        for run in runs:
            run.revision += 1
        self._write(
            runs,
            [(update.key, (step, now, figures)) for update in updates for step, figures in update.points],
        )

    def restore(self, runs: Sequence[tuple[Run, Sequence[TimedPoint]]]) -> None:
        self._write([run for run, _ in runs], [(run.key, point) for run, points in runs for point in points])

    def revisions(self) -> dict[str, int]:
        return self._revisions.copy()

    def saved(self, key: str) -> Run:
        """A copy of the run, as it was last saved."""
        with self._transaction() as database:
            return _read(*database.execute("SELECT * FROM runs WHERE key = ?", (key,)).fetchone())

    def points(self, key: str, after: int = -1) -> list[TimedPoint]:
        query = "SELECT step, milliseconds, figures FROM points WHERE key = ? AND step > ? ORDER BY step"
        with self._transaction() as database:
            return [
                (step, when, json.loads(text)) for step, when, text in database.execute(query, (key, after))
            ]

    def logged_model(self, key: str) -> str | None:
        """The URI that the run's model last had in MLflow; empty if it could not be saved."""
        with self._transaction() as database:
            row = database.execute("SELECT uri FROM logged WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def note_logged_model(self, key: str, uri: str) -> None:
        with self._transaction() as database:
            database.execute("REPLACE INTO logged VALUES (?, ?)", (key, uri))

    def _write(self, runs: Sequence[Run], points: Sequence[tuple[str, TimedPoint]]) -> None:
        with self._transaction() as database:
            database.executemany(
                "INSERT INTO runs VALUES (?1, ?2) ON CONFLICT (key) DO UPDATE SET run = ?2",
                [(_checked(run.key), json.dumps(run.to_json())) for run in runs],
            )
            database.executemany(
                "INSERT OR IGNORE INTO points VALUES (?, ?, ?, ?)",
                [(key, step, when, json.dumps(figures)) for key, (step, when, figures) in points],
            )
        self._runs.update({run.key: run for run in runs})
        self._revisions.update({run.key: run.revision for run in runs})

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connection:
                yield self._connection
        except sqlite3.DatabaseError as error:
            raise SweepStopped(f"cannot use {self.path}: {error}") from error


def _checked(key: str) -> str:
    if not re.fullmatch("[0-9a-f]+", key):  # files are named after it
        raise UsageError(f"{FILE} is damaged, or is not bisweep's: it has a run named {key!r}")
    return key


def _read(key: str, text: str) -> Run:
    run = Run(**json.loads(text))
    run.key = _checked(key)
    return run
