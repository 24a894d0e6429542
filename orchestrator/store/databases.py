"""Finds out whether one of a folder's SQLite files is damaged, and sets it aside."""

import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path

#: The folder's own MLflow store.
TRACKING_DATABASE = "mlflow.db"


def damage(path: Path, table: str, *, filled: bool = False) -> str | None:
    """What is wrong with a database that should have this table, perhaps `filled`; None if it is sound."""
    if not path.exists():
        return "it is missing"
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            verdict = database.execute("PRAGMA quick_check(1)").fetchone()[0]
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone():
                return "it is empty"
            if filled and not database.execute(f"SELECT 1 FROM {table}").fetchone():
                return f"it holds no {table}"
            # SQLite fills a last page that was cut short with zeros, and may not notice.
            if path.stat().st_size % database.execute("PRAGMA page_size").fetchone()[0]:
                return "it has been cut short"
    except sqlite3.OperationalError:  # locked or unreadable, which is no fault of its contents
        return None
    except sqlite3.DatabaseError as error:
        return str(error)
    return None if verdict == "ok" else "its contents are malformed"


def set_aside(path: Path, reason: str = "damaged") -> str:
    """Rename a database out of the way, and return a clause for the user that says where it went."""
    if not path.exists() or not path.stat().st_size:
        path.unlink(missing_ok=True)
        return ""
    names = (path.with_name(f"{path.name}.{reason}-{number}") for number in count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    if (journal := Path(f"{path}-journal")).exists():
        journal.rename(f"{kept}-journal")
    return f", and is kept as {kept.name}"
