"""What MLflow has no call for: storing many runs at once, a database's version, and its artifacts' paths.

This is the only SQL on MLflow's own tables, and it writes to no store but the folder's own. MLflow's client
spends 36 queries on a run, however small, which takes longer than training a small trial.
"""

import math
import shutil
import sqlite3
import uuid
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from bisweep.environment import environment
from bisweep.files import replacing
from bisweep.orchestrator.tracking.records import Record
from bisweep.tasks import DataError
from bisweep.tasks.cache import cached

#: MLflow keeps its connections for good. They would lead to a file that has since been replaced, and Windows
#: neither renames nor removes a file that is open.
NO_POOL = {"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}
_REVISION = "SELECT version_num FROM alembic_version"
_ARTIFACT_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]
#: The columns of the tables that hold a run.
_METRIC = "key value timestamp step is_nan run_uuid"
_COLUMNS = {
    "runs": "run_uuid name status start_time end_time experiment_id artifact_uri lifecycle_stage user_id "
    "source_type source_name source_version entry_point_name deleted_time",
    "tags": "key value run_uuid",
    "params": "key value run_uuid",
    "metrics": _METRIC,
    "latest_metrics": _METRIC,
}
_ON_CONFLICT = {
    "runs": "(run_uuid) DO UPDATE SET status = excluded.status, end_time = excluded.end_time",
    "tags": "(key, run_uuid) DO UPDATE SET value = excluded.value WHERE key != 'mlflow.runName'",
    "latest_metrics": "(key, run_uuid) DO UPDATE SET (value, timestamp, step, is_nan) = "
    "(excluded.value, excluded.timestamp, excluded.step, excluded.is_nan) WHERE excluded.step >= step",
}


def sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def create(path: Path) -> None:
    with replacing(path) as partial:
        partial.write_bytes(_empty_database())


def is_of_another_mlflow(uri: str) -> bool:
    """Whether another version of MLflow made the database. This one would migrate it, or refuse it."""
    from sqlalchemy import NullPool, create_engine, inspect, text

    with create_engine(uri, poolclass=NullPool).connect() as database:
        if not inspect(database).has_table("alembic_version"):
            return False
        revision = database.execute(text(_REVISION)).scalar()
    with closing(sqlite3.connect(":memory:")) as empty:
        empty.deserialize(_empty_database())
        return bool(revision != empty.execute(_REVISION).fetchone()[0])


def copy_migrated(source: Path, target: Path) -> bool:
    """Write a copy of a SQLite store that this MLflow can open. False if it is from a newer MLflow."""
    from alembic.util import CommandError
    from mlflow.db import upgrade

    try:
        with replacing(target) as partial, environment(NO_POOL):
            shutil.copyfile(source, partial)
            upgrade.main([sqlite_uri(partial)], standalone_mode=False)
    except CommandError:
        return False
    return True


def takes_runs(path: Path) -> bool:
    """Whether the store has the very columns that `write_runs` fills. A later MLflow may have others."""
    query = "SELECT name FROM pragma_table_info(?)"
    with closing(sqlite3.connect(path, timeout=60)) as database:
        return all(
            {name for (name,) in database.execute(query, (table,))} == set(columns.split())
            for table, columns in _COLUMNS.items()
        )


def write_runs(path: Path, experiment: str, artifacts: str, records: Sequence[Record]) -> None:
    """Store the records in one transaction, as MLflow's client would, and give the new ones their ids."""
    rows: dict[str, list[tuple[object, ...]]] = {table: [] for table in _COLUMNS}
    for record in records:
        run_id = record.run_id = record.run_id or uuid.uuid4().hex
        own = (run_id, record.name, record.status, record.start, record.end, experiment)
        rows["runs"] += [
            (*own, f"{artifacts}/{run_id}/artifacts", "active", "unknown", "UNKNOWN", "", "", "", None)
        ]
        rows["tags"] += [(*tag, run_id) for tag in (record.tags | {"mlflow.runName": record.name}).items()]
        rows["params"] += [(*parameter, run_id) for parameter in record.parameters.items()]
        metrics = [
            (key, 0.0 if math.isnan(value) else value, timestamp, step, math.isnan(value), run_id)
            for key, value, timestamp, step in record.metrics
        ]
        rows["metrics"] += metrics
        rows["latest_metrics"] += {metric[0]: metric for metric in metrics}.values()
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        for table, columns in _COLUMNS.items():
            names = columns.split()
            insert = f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
            database.executemany(f"{insert} ON CONFLICT {_ON_CONFLICT.get(table, 'DO NOTHING')}", rows[table])


def relocate(path: Path, old: str, new: str) -> None:
    """Replace the start of every artifact's path. MLflow stores them whole."""
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        for table, column in _ARTIFACT_COLUMNS:
            database.execute(
                f"UPDATE {table} SET {column} = ?2 || substr({column}, length(?1) + 1) "
                f"WHERE instr({column}, ?1) = 1",
                (old, new),
            )


def artifact_places(path: Path) -> set[str]:
    """Every place that the store names for the artifacts of a run or a model."""
    queries = (
        f"SELECT {column} FROM {table} WHERE {column} != ''" for table, column in _ARTIFACT_COLUMNS[1:]
    )
    with closing(sqlite3.connect(path, timeout=60)) as database:
        return {str(place) for query in queries for (place,) in database.execute(query)}


@cache
def _empty_database() -> bytes:
    """A new store. MLflow's migrations take seconds, so their result is kept with the data."""
    from mlflow import __version__

    try:
        return bytes(cached(f"empty-mlflow-{__version__}", _migrate_from_nothing))
    except DataError:  # a sweep needs no right to write there
        return _migrate_from_nothing()


def _migrate_from_nothing() -> bytes:
    """A new store's bytes. It is made apart, since MLflow cannot open one whose creation was cut short."""
    from mlflow import MlflowClient

    with environment(NO_POOL), TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        MlflowClient(sqlite_uri(path := Path(folder, "empty.db"))).search_experiments(max_results=1)
        return path.read_bytes()
