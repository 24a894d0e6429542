"""The record of a sweep: every run and every point of its curves, in one SQLite file.

It is written first. MLflow and the Optuna studies follow it, so neither can lose anything by being away.
"""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from bisweep.errors import SweepStopped
from bisweep.orchestrator.record.learned import MODEL, keep
from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.trial import Run, Update
from bisweep.settings import Settings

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
    """The queue changes the `Run` objects and saves them; the tracker's thread reads what was saved."""

    def __init__(self, folder: Path, *, writing: bool = True) -> None:
        self.folder, self.path = folder, folder / FILE
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
        with self._transaction() as database:
            database.executescript(_SCHEMA if writing else "")
            self._runs = {
                key: _read(key, text) for key, text in database.execute("SELECT * FROM runs ORDER BY rowid")
            }
        self._revisions = {key: run.revision for key, run in self._runs.items()}

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def runs(self) -> list[Run]:
        """Those that no edit has superseded, in the order of their proposal."""
        return [run for run in self.every_run() if not run.superseded]

    def every_run(self) -> list[Run]:
        return list(self._runs.values())

    def __getitem__(self, key: str) -> Run:
        return self._runs[key]

    def add(self, runs: Sequence[Run]) -> list[Run]:
        """Record those that are new, and return the ledger's own object for each."""
        places = {(run.role, run.group) for run in runs}
        known = {run.identity(): run for run in self.runs() if (run.role, run.group) in places}
        new = {run.identity(): run for run in runs if run.identity() not in known}
        self.save(list(new.values()))
        known |= new
        return [known[run.identity()] for run in runs]

    def save(self, runs: Sequence[Run], updates: Sequence[Update] = ()) -> None:
        """All or nothing. A point keeps its first time, which is how MLflow knows one sent twice."""
        now = time.time_ns() // 1_000_000
        for run in runs:
            run.revision += 1
        self._write(
            runs,
            [(update.key, (step, now, figures)) for update in updates for step, figures in update.points],
        )

    def restore(self, runs: Sequence[tuple[Run, Sequence[TimedPoint]]]) -> None:
        self._write([run for run, _ in runs], [(run.key, point) for run, points in runs for point in points])

    def bring_up_to_date(self, outline: Outline, kinds: Mapping[str, type[Settings]]) -> None:
        """Before a sweep goes on: supersede an edited method's runs, and have failed ones tried again."""
        editions, changed = {group.method: group.edition for group in outline.groups.values()}, []
        for run in self.runs():
            before = run.written()
            is_tasks_control = run.role == "control" and not run.frozen_v
            if not is_tasks_control and run.edition < editions.get(run.method, 0):
                run.superseded, run.winner = True, False
            elif run.method in kinds:
                # A setting that was added since had no effect then, which is what its own default means.
                specs = kinds[run.method].specs().values()
                run.settings = {spec.name: run.settings.get(spec.name, spec.default) for spec in specs}  # type: ignore[misc]
                if run.status == "failed" and (run.role, outline.search) != ("search", "tune"):
                    run.status, run.error, run.stop_reason = "unfinished", "", ""
            changed += [run] if run.written() != before else []
        self.save(changed)
        with self._transaction() as database:
            # Format 1 kept a model here until MLflow had it.
            if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'models'").fetchone():
                for key, pickled in database.execute("SELECT * FROM models").fetchall():
                    keep(self.folder, key, MODEL, pickled)
                database.execute("DROP TABLE models")

    def mark_winners(self, winners: Mapping[str, Run]) -> None:
        """The chosen trials, and their other runs."""
        changed = []
        for run in self.runs():
            chosen = winners.get(run.group)
            if run.winner != bool(
                chosen and (run is chosen if run.role == "search" else run.repeats(chosen))
            ):
                run.winner = not run.winner
                changed.append(run)
        self.save(changed)

    def revisions(self) -> dict[str, int]:
        return self._revisions.copy()

    def saved(self, key: str) -> Run:
        """A copy, as last saved."""
        with self._transaction() as database:
            return _read(*database.execute("SELECT * FROM runs WHERE key = ?", (key,)).fetchone())

    def points(self, key: str, after: int = -1) -> list[TimedPoint]:
        query = "SELECT step, milliseconds, figures FROM points WHERE key = ? AND step > ? ORDER BY step"
        with self._transaction() as database:
            return [
                (step, when, json.loads(text)) for step, when, text in database.execute(query, (key, after))
            ]

    def logged_model(self, key: str) -> str | None:
        """The URI that the run's model last had in MLflow."""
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
                [(run.key, json.dumps(run.written())) for run in runs],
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


def _read(key: str, text: str) -> Run:
    run = Run(**json.loads(text))
    run.key = key
    return run
