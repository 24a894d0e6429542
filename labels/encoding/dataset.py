"""A doubtful table and a trusted one, checked against each other and encoded alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bisweep.errors import UsageError
from bisweep.labels.encoding.cells import MISSING, decimal_mark, word, words
from bisweep.labels.encoding.classes import Classes, read_classes
from bisweep.labels.encoding.columns import Column, encode_column
from bisweep.labels.encoding.text import text_features
from bisweep.labels.options import COLUMN_OPTIONS, MARK_NAMES, MAX_CELLS, MAX_FEATURES, ReadingOptions
from bisweep.labels.reading.table import InputTable, no_such_column, some

FEWEST_ROWS, FEWEST_TRUSTED_ROWS, FEWEST_TEXT_FEATURES = 10, 6, 16
#: With more columns than this, a second feature for each to mark its missing cells is not worth the room.
MOST_GAP_MARKERS = 200


@dataclass(frozen=True)
class Dataset:
    #: Centred. The doubtful table's rows, and then the trusted table's.
    features: np.ndarray
    classes: Classes
    #: How many features come before those of text.
    plain_features: int
    #: For each doubtful row, its place among the trusted rows if it is there too, else -1.
    twins: np.ndarray
    columns: Sequence[Column]
    notes: Sequence[str]

    @property
    def in_doubt(self) -> np.ndarray:
        """The rows to learn from and to judge: those with a label that nothing else settles."""
        return np.flatnonzero((self.classes.given >= 0) & (self.twins < 0))


def encode(
    doubtful: InputTable, trusted: InputTable | None, label: str, options: ReadingOptions, old: bool = False
) -> Dataset:
    """`old` is the encoding of 0.1.0, which stored sweeps rest on: text is used only if it is named."""
    tables = [doubtful] if trusted is None else [doubtful, trusted]
    for table, fewest in zip(tables, (FEWEST_ROWS, FEWEST_TRUSTED_ROWS), strict=False):
        if table.key(label) is None:
            raise UsageError(no_such_column(table.source, label, "--label", table.names))
        if len(table) < fewest:
            raise UsageError(f"{table.source} has {len(table)} row(s); at least {fewest} are needed.")
    decimal = MARK_NAMES.get(options.decimal, options.decimal)
    if decimal not in ("", ".", ","):
        raise UsageError(f"--decimal must be '.' or ',', not {options.decimal!r}.")
    roles = _roles(tables, label, options)
    keys = _shared_keys(tables, roles)
    classes = read_classes(tables, label, options)
    with_numbers = [key for key in keys if roles.get(key) not in ("categorical", "text")]
    marks = [decimal or decimal_mark(table, with_numbers) for table in tables]
    missing = MISSING | {word(text) for text in options.missing}

    excluded = (key for key in doubtful.places if roles.get(key) == "exclude")
    columns = {key: Column(doubtful.name(key), "left out", "as asked") for key in excluded}
    blocks, width = [], 0
    for key in keys:
        columns[key], block = encode_column(tables, key, marks, missing, roles.get(key, ""), old)
        if block is not None and key not in roles and _copies_label(block, classes.given):
            detail = "it repeats the label (--categorical keeps it)"
            columns[key], block = Column(doubtful.name(key), "left out", detail), None
        if block is not None:
            if len(keys) > MOST_GAP_MARKERS and columns[key].use == "number":
                block = block[:, :1]
            blocks.append(block)
            width += block.shape[1]
            if width > MAX_FEATURES or len(block) * width > MAX_CELLS:
                raise UsageError(
                    f"the table is too large once encoded: {len(block):,} rows of {width:,}+ features. "
                    f"The limit is {MAX_FEATURES:,} features and {MAX_CELLS:,} cells; --exclude columns."
                )
    if texts := [_words(tables, key) for key in keys if columns[key].use == "text"]:
        blocks.append(text_features(texts, max(MAX_CELLS // len(texts[0]) - width, FEWEST_TEXT_FEATURES)))
    report = [columns[key] for key in doubtful.places if key in columns]
    if not blocks:
        reasons = "; ".join(f"{column.name!r}: {column.detail}" for column in report[:8])
        fix = "--numeric, --categorical and --text keep a column."
        raise UsageError(f"{doubtful.source} has no column to learn from ({reasons or 'no other'}). {fix}")
    features = np.ascontiguousarray(np.concatenate([block.T for block in blocks]).T)
    identifiers = [key for key in keys if columns[key].use == "identifier"]
    twins = _twins(tables, features, identifiers, classes)
    features -= features.mean(axis=0, dtype=float)
    notes = [note for table in tables for note in table.notes] + list(classes.notes)
    if (twins >= 0).any():
        notes.append(f"{(twins >= 0).sum():,} row(s) are among the trusted rows too, which settle them.")
    dataset = Dataset(features, classes, width, twins, report, notes)
    if len(dataset.in_doubt) < FEWEST_ROWS:
        found = f"{len(dataset.in_doubt)} labelled row(s) that are not among the trusted rows"
        raise UsageError(f"{doubtful.source} has {found}; at least {FEWEST_ROWS} are needed.")
    return dataset


def _roles(tables: Sequence[InputTable], label: str, options: ReadingOptions) -> dict[str, str]:
    """The option that names each column, by key."""
    roles = {str(table.key(label)): "label" for table in tables}
    for role in COLUMN_OPTIONS:
        for text in getattr(options, role):
            is_one_name = any(table.key(text) for table in tables)
            for name in [text] if is_one_name else text.split(","):
                keys = {key for table in tables if (key := table.key(name))}
                if not keys:
                    raise UsageError(no_such_column(tables[0].source, name, f"--{role}", tables[0].names))
                for key in keys:
                    if roles.setdefault(key, role) != role:
                        raise UsageError(f"column {name!r} is named by both --{roles[key]} and --{role}.")
    return roles


def _shared_keys(tables: Sequence[InputTable], roles: dict[str, str]) -> list[str]:
    """The columns to encode, sorted so that their order in a file changes nothing."""
    keys = [{key for key in table.places if roles.get(key) not in ("label", "exclude")} for table in tables]
    shared = set.intersection(*keys)
    differences = []
    for table, own in zip(tables, keys, strict=True):
        # A trailing delimiter makes an empty column, and pandas stores its index as a nameless one.
        named = [key for key in own - shared if not key.startswith(("index level", "unnamed: 0"))]
        if extra := [key for key in named if any(map(word, table.column(key).to_pylist()))]:
            differences.append(f"only {table.source} has {some(sorted(map(table.name, extra)))}")
    if differences:
        raise UsageError(f"the tables' columns differ: {'; '.join(differences)}. Rename or --exclude them.")
    return sorted(shared)


def _words(tables: Sequence[InputTable], key: str) -> np.ndarray:
    return words(table.column(key) for table in tables)


def _row_hashes(block: np.ndarray) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(block, copy=False), index=False).to_numpy()


def _copies_label(block: np.ndarray, given: np.ndarray) -> bool:
    """Whether the column is the label under other names: it would vouch for every wrong label."""
    rows = np.flatnonzero(given >= 0)
    values, labels = _row_hashes(block[rows]), given[rows]
    return len(pd.unique(values)) == len(pd.unique(labels)) == len(pd.unique(values + labels.astype("u8")))


def _twins(
    tables: Sequence[InputTable], features: np.ndarray, identifiers: Sequence[str], classes: Classes
) -> np.ndarray:
    rows = len(tables[0])
    if len(tables) == 1:
        return np.full(rows, -1)
    marks = {"": _row_hashes(features)} | {key: _words(tables, key) for key in identifiers}
    # Two files may number their rows apart; identifiers are needed only where features repeat.
    for frame in (pd.DataFrame({"": marks[""]}), pd.DataFrame(marks)):
        prints = pd.util.hash_pandas_object(frame, index=False).to_numpy()
        if len(pd.unique(prints[:rows])) >= 0.98 * rows:
            verdicts = pd.Series(classes.trusted).groupby(prints[rows:]).agg(["idxmin", "nunique"])
            agreed = verdicts["idxmin"][verdicts["nunique"] == 1]
            return agreed.reindex(prints[:rows], fill_value=-1).to_numpy()
    # Where rows repeat by chance, an equal row is not the same row.
    return np.full(rows, -1)
