"""Writes a table back with more columns, and never over a user's own work."""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from hashlib import file_digest
from itertools import count, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bisweep.errors import UsageError
from bisweep.files import replacing
from bisweep.labels.reading.files import PARQUET, check_suffix
from bisweep.labels.reading.table import InputTable, Layout

DELIMITER_OF = {".csv": ",", ".tsv": "\t", ".tab": "\t"}


@contextmanager
def output(out: Path, inputs: Sequence[Path], overwrite: bool = False) -> Iterator[Path]:
    """A new file that becomes `out` only if the block succeeds. It is made at once, to fail before work."""
    check_suffix(out)
    try:
        if refusal := _why_keep(out, inputs, overwrite):
            raise UsageError(refusal)
        with replacing(out.resolve()) as unfinished:
            unfinished.touch()
            if out.exists():
                unfinished.chmod(out.stat().st_mode)
            yield unfinished
            if refusal := _why_keep(out, inputs, overwrite):  # someone may have saved it meanwhile
                raise UsageError(refusal)
        Path.write_bytes(*_receipt(out))
    except (OSError, UnicodeEncodeError) as error:
        raise UsageError(f"cannot write --out {out}: {getattr(error, 'strerror', None) or error}") from error


def sample_path(out: Path, inputs: Sequence[Path]) -> Path:
    """The first name beside `out` that holds nobody's work."""
    paths = (out.with_stem(f"{out.stem}.sample-{number}") for number in count(1))
    return next(path for path in paths if not _why_keep(path, inputs, overwrite=False))


def _receipt(path: Path) -> tuple[Path, bytes]:
    """The hidden file that records what was written to `path`, and the checksum of what is there now."""
    with (path := path.resolve()).open("rb") as file:
        return path.with_name(f".{path.name}.sha256"), file_digest(file, "sha256").hexdigest().encode()


def _why_keep(out: Path, inputs: Sequence[Path], overwrite: bool) -> str | None:
    for path, written in product(inputs, (out, Path(f"{out.resolve()}.partial"))):
        if written.exists() and path.exists() and written.samefile(path):
            return f"--out {out} would replace the input {path}, which is never overwritten."
    if out.exists() and not out.is_file():
        return f"--out {out} is a folder or a device. Name a file."
    if out.exists() and out.stat().st_size and not overwrite:
        receipt, checksum = _receipt(out)
        if not receipt.exists() or receipt.read_bytes() != checksum:
            return f"--out {out} is not as clean wrote it. Name another file, or pass --overwrite to lose it."
    return None


def writer(table: InputTable, out: Path) -> Callable[[Path, Any, Mapping[str, pa.Array]], None]:
    """Writes some of the table's rows with more columns. To save memory, it holds cells or text, not both."""
    suffix, own = out.suffix.lower(), DELIMITER_OF.get(Path(table.source).suffix.lower())
    if table.layout and suffix not in PARQUET and (own is None or DELIMITER_OF.get(suffix, own) == own):
        return partial(_write_as_typed, table.layout)
    return partial(_write_cells, table.cells, suffix)


def _texts(values: pa.Array) -> list[str]:
    return [str(value).lower() if isinstance(value, bool) else str(value) for value in values.to_pylist()]


def _write_cells(cells: pa.Table, suffix: str, path: Path, rows: Any, added: Mapping[str, pa.Array]) -> None:
    cells = cells if len(rows) == len(cells) else cells.take(rows)
    for name, values in added.items():
        cells = cells.append_column(name, values if suffix in PARQUET else pa.array(_texts(values)))
    if suffix in PARQUET:
        return pq.write_table(cells, path)
    frame = cells.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    for place, field in enumerate(cells.schema):
        if pa.types.is_nested(field.type):  # pandas would print long lists with an ellipsis
            frame.isetitem(place, pd.Series(cells.column(place).to_pylist(), dtype=object))
    frame.to_csv(path, sep=DELIMITER_OF.get(suffix, ","), index=False)


def _write_as_typed(layout: Layout, path: Path, rows: Any, added: Mapping[str, pa.Array]) -> None:
    tails = [list(added), *zip(*map(_texts, added.values()), strict=True)]
    # `writerow` returns what `write` does: here, the quoted line.
    quote = csv.writer(SimpleNamespace(write=str), delimiter=layout.delimiter).writerow
    with path.open("w", encoding=layout.encoding, newline="") as file:
        for record, tail in zip([layout.header, *(layout.records[row] for row in rows)], tails, strict=True):
            file.write(record + layout.delimiter + quote(tail).removesuffix("\r\n") + layout.newline)
