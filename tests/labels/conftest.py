import argparse
import json

import numpy as np
import pandas as pd
import pytest

from bisweep.labels import command
from bisweep.labels.encoding.dataset import encode
from bisweep.labels.options import ReadingOptions
from bisweep.labels.reading.files import read_tables

KINDS = np.array(["apple", "pear", "plum"])
#: These rows of the `doubtful` fixture carry the next class's label.
WRONG = np.arange(3, 120, 10)


def fruit(rows, seed):
    random, kind = np.random.default_rng(seed), np.arange(rows) % 3
    return pd.DataFrame(
        {
            "weight": (3 + 3 * kind + random.normal(0, 0.4, rows)).round(2),
            "price": (2000 - 700 * kind + random.normal(0, 150, rows)).round(1),
            "origin": random.choice(["Lyon", "New York", "Tromsø"], rows),
            "kind": KINDS[kind],
        }
    )


@pytest.fixture
def doubtful():
    frame = fruit(120, seed=0)
    frame.loc[WRONG, "kind"] = KINDS[(WRONG + 1) % 3]
    return frame


@pytest.fixture
def trusted():
    return fruit(30, seed=1)


@pytest.fixture
def truth():
    return KINDS[np.arange(120) % 3]


@pytest.fixture
def save(tmp_path):
    """Writes a DataFrame, text or bytes to a file, and returns its path."""

    def write(contents, name="table.csv"):
        if isinstance(contents, pd.DataFrame):
            contents = contents.to_parquet() if name.endswith(".parquet") else contents.to_csv(index=False)
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    return write


@pytest.fixture
def read(save):
    """Saves one table or two, then reads and encodes them."""

    def run(contents, trusted=None, name="table.csv", label="kind", **values):
        options = ReadingOptions(**values)
        paths = save(contents, name), None if trusted is None else save(trusted, "trusted.csv")
        return encode(*read_tables(*paths, label, options), label, options)

    return run


@pytest.fixture
def run_clean(capsys):
    """Runs the command in this process; returns what it printed, parsed if it is JSON."""

    def run(path, out, *more):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        arguments = parser.parse_args([str(path), "--label", "kind", "--out", str(out), *map(str, more)])
        assert command.run(arguments) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if arguments.json else printed

    return run
