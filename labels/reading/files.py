"""Reading a table from a file, and writing it back with more columns."""

import csv
import io
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bisweep.errors import UsageError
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
    if trusted is None:
        return table, None
    try:
        # Lines counted in one file would be rows lost from the other.
        return table, read_table(trusted, label, replace(options, skip_rows=0, skip_footer=0))
    except UsageError as error:
        aside = " (Lines are never skipped on request in the trusted file: delete them there.)"
        raise UsageError(f"{error}{aside if '--skip-' in str(error) else ''}") from error


def read_table(path: Path, label: str, options: ReadingOptions) -> InputTable:
    _check_suffix(path)
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise UsageError(
                f"{path} is too large: {size:,} bytes. The limit is {MAX_BYTES / 2**30:g} GiB; "
                "clean it in parts."
            )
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
def replacing(out: Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """A new file that becomes `out` only if the block succeeds. It is made at once, to fail before work."""
    _check_suffix(out)
    try:
        for path in inputs:
            if out.exists() and path.exists() and out.samefile(path):
                raise UsageError(f"--out {out} is the input {path}, which is never overwritten.")
        if out.exists() and not out.is_file():
            raise UsageError(f"--out {out} is a folder or a device. Name a file.")
        target = out.resolve()
        partial = target.with_name(f".bisweep-{secrets.token_hex(4)}.partial{out.suffix}")
        partial.touch(exist_ok=False)
        try:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            yield partial
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, UnicodeEncodeError) as error:
        raise UsageError(f"cannot write --out {out}: {getattr(error, 'strerror', None) or error}") from error


def _text_to_keep(path: Path, table: InputTable) -> Layout | None:
    """The table's own text, unless the suffix of `path` asks for another format."""
    suffix, own = path.suffix.lower(), Path(table.source).suffix.lower()
    converts = suffix in DELIMITER_OF and own in DELIMITER_OF and DELIMITER_OF[suffix] != DELIMITER_OF[own]
    return None if converts or suffix in PARQUET else table.layout


def lighten(path: Path, table: InputTable) -> InputTable:
    """Only what `write_table` needs for `path`: parsed cells take more memory than the file itself."""
    return replace(table, cells=pa.table({})) if _text_to_keep(path, table) else table


def write_table(path: Path, table: InputTable, added: Mapping[str, pa.Array]) -> None:
    """Write in the format that the suffix names. A text file that keeps its format keeps its very text."""
    suffix = path.suffix.lower()
    if suffix in PARQUET:
        cells = table.cells
        for name, values in added.items():
            cells = cells.append_column(name, values)
        pq.write_table(cells, path)
        return
    texts = [[_text(value) for value in values.to_pylist()] for values in added.values()]
    if layout := _text_to_keep(path, table):
        _write_as_typed(path, layout, [list(added), *zip(*texts, strict=True)])
        return
    frame = table.cells.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    for place, field in enumerate(table.cells.schema):
        if pa.types.is_nested(field.type):
            # pandas would print long lists with an ellipsis.
            frame.isetitem(place, pd.Series(table.cells.column(place).to_pylist(), dtype=object))
    more = pd.DataFrame(dict(zip(added, texts, strict=True)))
    pd.concat([frame, more], axis=1).to_csv(path, sep=DELIMITER_OF.get(suffix, ","), index=False)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _write_as_typed(path: Path, layout: Layout, added: Iterable[Iterable[str]]) -> None:
    tail = io.StringIO()
    writer = csv.writer(tail, delimiter=layout.delimiter)
    with path.open("w", encoding=layout.encoding, newline="") as file:
        file.write(layout.byte_order_mark)
        for record, fields in zip([layout.header, *layout.records], added, strict=True):
            tail.seek(0)
            tail.truncate()
            writer.writerow(fields)
            file.write(record + layout.delimiter + tail.getvalue().removesuffix("\r\n") + layout.newline)
