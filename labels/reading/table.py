"""A user's table in memory, wherever it came from."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

import pandas as pd
import pyarrow as pa

from bisweep.errors import UsageError
from bisweep.labels.options import MAX_CELLS, MAX_ROWS, WRITTEN_COLUMNS


def fold(text: str) -> str:
    """What spellings have in common when they differ only in case, spaces or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fold_name(name: str) -> str:
    # Quotes survive parsing when a space stands between them and the delimiter.
    return fold(name.replace("_", " ").strip().strip('"'))


def some(names: Iterable[object], most: int = 8) -> str:
    """A short list for a message."""
    shown = [repr(name if len(name) <= 60 else name[:60] + "…") for name in map(str, names)]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def no_such_column(source: str, name: str, option: str, names: Sequence[str]) -> str:
    nearest = get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"{source} has no column {name!r} ({option}).{hint} Its columns: {some(names, 20)}."


def check_size(source: str, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or rows * columns > MAX_CELLS:
        limit = f"The limit is {MAX_ROWS:,} rows and {MAX_CELLS:,} cells; clean it in parts."
        raise UsageError(f"{source} is too large: {rows:,} rows of {columns:,} columns. {limit}")


@dataclass(frozen=True)
class Layout:
    """A text file as it was typed, so that its rows can be written back unchanged."""

    header: str  # with its byte-order mark, if any
    records: Sequence[str]
    lines: Sequence[int]  # on which each record starts
    delimiter: str
    newline: str
    encoding: str


@dataclass(frozen=True)
class InputTable:
    source: str  # what messages call it
    cells: pa.Table
    layout: Layout | None = None
    notes: Sequence[str] = ()

    def __len__(self) -> int:
        return self.cells.num_rows

    @cached_property
    def names(self) -> list[str]:
        return [name.strip() or f"Unnamed: {place}" for place, name in enumerate(self.cells.column_names)]

    @cached_property
    def places(self) -> dict[str, int]:
        """Each column's position by key: its folded name, or its exact name where two fold alike."""
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise UsageError(f"{self.source} has more than one column named {some(repeated)}. Rename them.")
        folded = Counter(map(fold_name, self.names))
        keys = (fold_name(name) if folded[fold_name(name)] == 1 else name for name in self.names)
        return {key: place for place, key in enumerate(keys)}

    def key(self, name: str) -> str | None:
        return next((key for key in (name.strip(), fold_name(name)) if key in self.places), None)

    def name(self, key: str) -> str:
        return self.names[self.places[key]]

    def column(self, key: str) -> pa.Array:
        values = self.cells.column(self.places[key]).combine_chunks()
        return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values

    def check_names_free(self) -> None:
        if taken := [name for name in self.names if name in WRITTEN_COLUMNS]:
            raise UsageError(f"{self.source} already has {some(taken)}, which the result adds. Rename them.")

    def where(self, row: int) -> str:
        return self.source + (f", line {self.layout.lines[row]}" if self.layout else f", row {row} (from 0)")


def from_frame(source: str, frame: pd.DataFrame) -> InputTable:
    check_size(source, *frame.shape)
    columns = []
    for _, series in frame.items():
        try:
            columns.append(pa.array(series, from_pandas=True))
        except (pa.ArrowException, OverflowError):
            # Objects of mixed types are read as a text file's cells would be.
            columns.append(pa.array(series.astype(object).map(str).mask(series.isna()), from_pandas=True))
    return InputTable(source, pa.table(columns, names=[str(name) for name in frame.columns]))
