"""Reads a table from a CSV, TSV or Parquet file."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bisweep.errors import UsageError
from bisweep.labels.options import MAX_BYTES, ReadingOptions
from bisweep.labels.reading.delimited import read_delimited
from bisweep.labels.reading.table import InputTable, check_size

PARQUET = (".parquet", ".pq")
UNSUPPORTED = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".gz", ".zip", ".feather", ".npy")
Tables = tuple[InputTable, InputTable | None]


def read_tables(path: Path, trusted: Path | None, label: str, options: ReadingOptions) -> Tables:
    if min(options.skip_rows, options.skip_footer) < 0:
        raise UsageError("--skip-rows and --skip-footer cannot be negative.")
    # Lines counted in one file would be rows lost from the other.
    table, unskipped = read_table(path, label, options), replace(options, skip_rows=0, skip_footer=0)
    try:
        return table, read_table(trusted, label, unskipped) if trusted else None
    except UsageError as error:
        aside = " (Lines are never skipped on request in the trusted file: delete them there.)"
        raise UsageError(f"{error}{aside if '--skip-' in str(error) else ''}") from error


def read_table(path: Path, label: str, options: ReadingOptions) -> InputTable:
    check_suffix(path)
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UsageError(f"{path} is too large: {size:,} bytes. The limit is {MAX_BYTES / 2**30:g} GiB.")
        if path.suffix.lower() not in PARQUET:
            return read_delimited(path, label, options)
        with pq.ParquetFile(path) as file:
            about, groups = file.metadata, map(file.metadata.row_group, range(file.num_row_groups))
            # Counted by value, since one column of embeddings holds many.
            values = sum(g.column(place).num_values for g in groups for place in range(g.num_columns))
            check_size(str(path), about.num_rows, values // max(about.num_rows, 1) - 1)
            return InputTable(str(path), file.read())
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def check_suffix(path: Path) -> None:
    if path.suffix.lower() in UNSUPPORTED:
        raise UsageError(f"{path}: {path.suffix} files are not supported. Use CSV, TSV or Parquet.")
