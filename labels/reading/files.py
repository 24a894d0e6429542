"""Reading a table from a file, and writing it back with more columns."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bisweep.errors import UsageError
from bisweep.files import replacing
from bisweep.labels.options import MAX_BYTES, ReadingOptions
from bisweep.labels.reading.delimited import read_delimited
from bisweep.labels.reading.table import InputTable, Layout, check_size

PARQUET = (".parquet", ".pq")
DELIMITER_OF = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
UNSUPPORTED = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".gz", ".zip", ".feather", ".npy")


def read_tables(
    path: Path, trusted: Path | None, label: str, options: ReadingOptions
) -> tuple[InputTable, InputTable | None]:
    if min(options.skip_rows, options.skip_footer) < 0:
        raise UsageError("--skip-rows and --skip-footer cannot be negative.")
    table = read_table(path, label, options)
    try:
        # Lines counted in one file would be rows lost from the other.
        unskipped = replace(options, skip_rows=0, skip_footer=0)
        return table, read_table(trusted, label, unskipped) if trusted else None
    except UsageError as error:
        aside = " (Lines are never skipped on request in the trusted file: delete them there.)"
        raise UsageError(f"{error}{aside if '--skip-' in str(error) else ''}") from error


def read_table(path: Path, label: str, options: ReadingOptions) -> InputTable:
    _check_suffix(path)
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise UsageError(f"{path} is too large: {size:,} bytes. The limit is {MAX_BYTES / 2**30:g} GiB.")
        if path.suffix.lower() not in PARQUET:
            return read_delimited(path, label, options)
        with pq.ParquetFile(path) as file:
            about = file.metadata
            groups = map(about.row_group, range(about.num_row_groups))
            # Counted by value, since one column of embeddings holds many.
            values = sum(g.column(place).num_values for g in groups for place in range(g.num_columns))
            check_size(str(path), about.num_rows, values // max(about.num_rows, 1) - 1)
            return InputTable(str(path), file.read())
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _check_suffix(path: Path) -> None:
    if path.suffix.lower() in UNSUPPORTED:
        raise UsageError(f"{path}: {path.suffix} files are not supported. Use CSV, TSV or Parquet.")


@contextmanager
def output(out: Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """A new file that becomes `out` only if the block succeeds. It is made at once, to fail before work."""
    _check_suffix(out)
    try:
        for path, written in product(inputs, (out, Path(f"{out.resolve()}.partial"))):
            if written.exists() and path.exists() and written.samefile(path):
                raise UsageError(f"--out {out} would replace the input {path}, which is never overwritten.")
        if out.exists() and not out.is_file():
            raise UsageError(f"--out {out} is a folder or a device. Name a file.")
        with replacing(out.resolve()) as unfinished:
            unfinished.touch()
            if out.exists():
                unfinished.chmod(out.stat().st_mode)
            yield unfinished
    except (OSError, UnicodeEncodeError) as error:
        raise UsageError(f"cannot write --out {out}: {getattr(error, 'strerror', None) or error}") from error


def writer(table: InputTable, suffix: str) -> Callable[[Path, Mapping[str, pa.Array]], None]:
    """Writes the table with more columns. To save memory, it holds the cells or the text, not both."""
    if suffix in PARQUET:
        return partial(_write_parquet, table.cells)
    own = DELIMITER_OF.get(Path(table.source).suffix.lower())
    if table.layout and (own is None or DELIMITER_OF.get(suffix, own) == own):
        return partial(_write_as_typed, table.layout)
    return partial(_write_delimited, table.cells, DELIMITER_OF.get(suffix, ","))


def _write_parquet(cells: pa.Table, path: Path, added: Mapping[str, pa.Array]) -> None:
    for name, values in added.items():
        cells = cells.append_column(name, values)
    pq.write_table(cells, path)


def _texts(values: pa.Array) -> list[str]:
    return [str(value).lower() if isinstance(value, bool) else str(value) for value in values.to_pylist()]


def _write_delimited(cells: pa.Table, delimiter: str, path: Path, added: Mapping[str, pa.Array]) -> None:
    frame = cells.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    for place, field in enumerate(cells.schema):
        if pa.types.is_nested(field.type):
            # pandas would print long lists with an ellipsis.
            frame.isetitem(place, pd.Series(cells.column(place).to_pylist(), dtype=object))
    frame = frame.assign(**{name: _texts(values) for name, values in added.items()})
    frame.to_csv(path, sep=delimiter, index=False)


def _write_as_typed(layout: Layout, path: Path, added: Mapping[str, pa.Array]) -> None:
    tails = [list(added), *zip(*map(_texts, added.values()), strict=True)]
    # `writerow` returns what `write` does: here, the quoted line.
    quote = csv.writer(SimpleNamespace(write=str), delimiter=layout.delimiter).writerow
    with path.open("w", encoding=layout.encoding, newline="") as file:
        for record, tail in zip([layout.header, *layout.records], tails, strict=True):
            file.write(record + layout.delimiter + quote(tail).removesuffix("\r\n") + layout.newline)
