"""The label column as class numbers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from bisweep.errors import UsageError
from bisweep.labels.encoding.cells import distinct, word
from bisweep.labels.options import ABSENT_CHOICES, FORMER_LABEL, ReadingOptions
from bisweep.labels.reading.table import InputTable, some

MAX_CLASSES, MAX_ROWS_TIMES_CLASSES = 200, 10_000_000


@dataclass(frozen=True)
class Classes:
    #: Each class as the doubtful table most often spells it.
    names: Sequence[Any]
    #: Each doubtful row's class: -1 if its label is empty, or is ruled out by `--absent-classes wrong`.
    given: np.ndarray
    trusted: np.ndarray
    #: Each trusted row's class before it was checked, where the trusted table records that; else -1.
    former: np.ndarray
    #: The doubtful table's label column, untouched.
    as_given: pa.Array
    notes: Sequence[str]

    @property
    def all_trusted(self) -> bool:
        """Whether the trusted rows show every class."""
        return len(np.unique(self.trusted)) == len(self.names)


def read_classes(tables: Sequence[InputTable], label: str, options: ReadingOptions) -> Classes:
    if options.absent_classes not in ABSENT_CHOICES:
        raise UsageError(f"--absent-classes must be one of {some(ABSENT_CHOICES)}.")
    columns = [table.column(str(table.key(label))) for table in tables]
    if any(pa.types.is_nested(column.type) for column in columns):
        raise UsageError(f"--label {label!r} holds lists or records. Each row needs one class.")
    spellings, labels = [], []
    for column in columns:
        levels, index = distinct(column)
        keys = [word(level, options.exact_labels) for level in levels]
        spelt: dict[str, Counter] = defaultdict(Counter)
        for key, level, count in zip(keys, levels, np.bincount(index), strict=True):
            if key:
                spelt[key][level] = count
        spellings.append(spelt)
        labels.append(np.array(keys, dtype=object)[index])
    # The doubtful table comes last, so its spelling wins.
    names = {key: seen.most_common(1)[0][0] for spelt in spellings[::-1] for key, seen in spelt.items()}
    _check_count(tables[0], label, list(spellings[0]), len(names))

    notes = []
    texts = ({str(level) for spelt in spellings for level in spelt.get(key, ())} for key in sorted(names))
    if merged := [sorted(seen) for seen in texts if len(seen) > 1]:
        examples = "; ".join(some(seen, 4) for seen in merged[:3])
        notes.append(f"Spellings were taken as one class ({examples}). --exact-labels keeps them apart.")
    if len(empty := np.flatnonzero(labels[0] == "")):
        where = f"The first is {tables[0].where(empty[0])}; if it is a row of units, delete it."
        notes.append(f"{len(empty):,} row(s) have no label: they are flagged, with a suggestion. {where}")
    if len(tables) > 1:
        if len(empty := np.flatnonzero(labels[1] == "")):
            raise UsageError(f"{tables[1].where(empty[0])}: a trusted row has no label. Fill it in.")
        absent = [names[key] for key in sorted(names.keys() - spellings[1].keys())]
        if absent and options.absent_classes == "wrong":
            notes.append(f"Every row labelled {some(absent)} is flagged: no trusted row has that class.")
            names = {key: names[key] for key in spellings[1]}
            _check_count(tables[1], label, list(names), len(names))

    number = {key: place for place, key in enumerate(sorted(names))}
    given, *trusted = (np.array([number.get(key, -1) for key in keys]) for keys in labels)
    former = np.full_like(truth := trusted[0] if trusted else given[:0], -1)
    if len(truth) and (recorded := tables[1].key(FORMER_LABEL)):
        cells = tables[1].column(recorded).to_pylist()
        former[:] = [number.get(word(cell, options.exact_labels), -1) for cell in cells]
    return Classes([names[key] for key in number], given, truth, former, columns[0], notes)


def _check_count(table: InputTable, label: str, own: Sequence[str], count: int) -> None:
    if len(own) < 2:
        found = f"only one class, {some(own)}" if own else "no labels"
        raise UsageError(f"column {label!r} of {table.source} has {found}. --label needs two or more.")
    if count > MAX_CLASSES or len(own) > max(len(table) / 2, 5):
        rule = f"--label must name a column of classes: at most {MAX_CLASSES}, with two rows each on average."
        raise UsageError(f"column {label!r} has {count:,} distinct values in {len(table):,} rows. {rule}")
    if count * len(table) > MAX_ROWS_TIMES_CLASSES:
        size = f"{len(table):,} rows times {count} classes"
        raise UsageError(f"{table.source} is too large: {size}. The limit is {MAX_ROWS_TIMES_CLASSES:,}.")
