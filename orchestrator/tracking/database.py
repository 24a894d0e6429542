"""What MLflow has no call for: reading a database's version without migrating it, and moving its paths.

This is the only SQL on MLflow's own tables.
"""

import shutil
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from bisweep.environment import environment
from bisweep.files import replacing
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


def relocate(path: Path, old: str, new: str) -> None:
    """Replace the start of every artifact's path. MLflow stores them whole."""
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        for table, column in _ARTIFACT_COLUMNS:
            database.execute(
                f"UPDATE {table} SET {column} = ?2 || substr({column}, length(?1) + 1) "
                f"WHERE instr({column}, ?1) = 1",
                (old, new),
            )


@cache
def _empty_database() -> bytes:
    """A new store. MLflow's migrations take seconds, so their result is kept with the data."""
    from mlflow import __version__

    try:
        return bytes(cached(f"empty-mlflow-{__version__}", _migrate_from_nothing))
    except DataError:  # a sweep needs no right to write there
        return _migrate_from_nothing()


def _migrate_from_nothing() -> bytes:
    """Made apart, since MLflow cannot open a database whose creation was cut short."""
    from mlflow import MlflowClient

    with environment(NO_POOL), TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        MlflowClient(sqlite_uri(path := Path(folder, "empty.db"))).search_experiments(max_results=1)
        return path.read_bytes()
