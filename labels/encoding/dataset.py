"""A doubtful table and a trusted one, checked against each other and encoded alike."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bisweep.errors import UsageError
from bisweep.labels.encoding.cells import MISSING, decimal_mark, word, words
from bisweep.labels.encoding.classes import Classes, read_classes
from bisweep.labels.encoding.columns import Column, encode_column, text_features
from bisweep.labels.encoding.repeats import find_twins, label_copies
from bisweep.labels.options import COLUMN_OPTIONS, MARK_NAMES, MAX_CELLS, WRITTEN_COLUMNS, ReadingOptions
from bisweep.labels.reading.table import InputTable, fold_name, no_such_column, some

MAX_FEATURES, FEWEST_ROWS, FEWEST_TRUSTED_ROWS, FEWEST_TEXT_FEATURES = 8192, 10, 6, 16
#: With more columns than this, a second feature for each to mark its missing cells is not worth the room.
MOST_GAP_MARKERS = 200
ADDED_KEYS = re.compile("|".join(["index level.*", "unnamed: 0.*", *map(fold_name, WRITTEN_COLUMNS)]))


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


def encode(doubtful: InputTable, trusted: InputTable | None, label: str, options: ReadingOptions) -> Dataset:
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
    blocks, width = {}, 0

    def used_as(*uses: str) -> list[str]:
        return [key for key in keys if columns[key].use in uses]

    for key in keys:
        columns[key], block = encode_column(tables, key, marks, missing, roles.get(key, ""))
        if block is not None:
            is_bare = len(keys) > MOST_GAP_MARKERS and columns[key].use == "number"
            blocks[key] = block[:, :1] if is_bare else block
            width += blocks[key].shape[1]
            if width > MAX_FEATURES or len(block) * width > MAX_CELLS:
                limit = f"The limit is {MAX_FEATURES:,} features and {MAX_CELLS:,} cells; --exclude columns."
                raise UsageError(f"too large: {len(block):,} rows encode as {width:,}+ features. {limit}")
    if texts := [words(table.column(key) for table in tables) for key in used_as("text")]:
        blocks[""] = text_features(texts, max(MAX_CELLS // len(texts[0]) - width, FEWEST_TEXT_FEATURES))
    plain = {key: doubtful.column(key) for key in used_as("number", "category") if key not in roles}
    for key in label_copies(plain, classes.given, blocks, missing):
        columns[key] = Column(doubtful.name(key), "left out", "it repeats the label; --categorical keeps it")
        width -= blocks.pop(key).shape[1]
    report = [columns[key] for key in doubtful.places if key in columns]
    if not blocks:
        reasons = "; ".join(f"{column.name!r}: {column.detail}" for column in report[:8])
        fix = "--numeric, --categorical and --text keep a column."
        raise UsageError(f"{doubtful.source} has no column to learn from ({reasons or 'no other'}). {fix}")
    features = np.ascontiguousarray(np.concatenate([block.T for block in blocks.values()]).T)
    identifiers = (words(table.column(key) for table in tables) for key in used_as("identifier"))
    twins = find_twins(features, identifiers, classes.trusted) if trusted else np.full(len(doubtful), -1)
    # Rows that were reviewed from the table need not show every class.
    from_table = max((twins >= 0).sum(), (classes.former >= 0).sum()) >= len(classes.trusted) / 2
    if options.absent_classes == "refuse" and not from_table and not classes.all_trusted:
        absent = np.setdiff1d(classes.given[classes.given >= 0], classes.trusted)
        raise UsageError(
            f"the trusted rows in {tables[1].source} have no class {some(classes.names[k] for k in absent)}, "
            f"which is in {doubtful.where(int(np.argmax(classes.given == absent[0])))}. Add trusted rows for "
            "it; or pass --absent-classes keep if it is a real class, or --absent-classes wrong if a slip."
        )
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
        # Columns that `clean` or pandas added do not count, nor an empty one, as a trailing delimiter makes.
        named = [key for key in own - shared if not ADDED_KEYS.fullmatch(key)]
        if extra := [key for key in named if any(map(word, table.column(key).to_pylist()))]:
            differences.append(f"only {table.source} has {some(sorted(map(table.name, extra)))}")
    if differences:
        raise UsageError(f"the tables' columns differ: {'; '.join(differences)}. Rename or --exclude them.")
    return sorted(shared)
