"""CSV and TSV files. Every cell is read as text; what it means is settled later."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from bisweep.errors import UsageError
from bisweep.labels.options import MARK_NAMES, MAX_BYTES, ReadingOptions
from bisweep.labels.reading.table import InputTable, Layout, check_size, fold, fold_name, no_such_column

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
PART_BYTES = 2**24
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?")


def read_delimited(path: Path, label: str, options: ReadingOptions) -> InputTable:
    lines = _read_lines(path, options.encoding)
    mark = "\ufeff" if lines and lines[0].startswith("\ufeff") else ""
    if not any(line.strip("\ufeff \t\r\n") for line in lines):
        raise UsageError(f"{path} is empty.")
    lines[0] = lines[0].removeprefix(mark)
    csv.field_size_limit(MAX_BYTES)
    top, delimiter = _find_header(path, lines, label, options)

    newline = lines[top][len(lines[top].rstrip("\r\n")) :]
    filled_lines = sum(not line.isspace() for line in lines[top + 1 :])
    rows = _rows(path, lines, top, delimiter)
    _, header, names = next(rows)
    check_size(str(path), filled_lines, len(names) - 1)
    records, starts, widths, empty = [], [], [], 0
    for start, record, fields in rows:
        if fields == names:
            raise UsageError(f"{path}, line {start}, repeats the header. Delete that line.")
        if any(field.strip() for field in fields):
            records.append(record)
            starts.append(start)
            widths.append(len(fields))
        else:
            empty += 1
    kept = max(len(records) - options.skip_footer, 0)
    del records[kept:], starts[kept:], widths[kept:]
    if not records:
        raise UsageError(f"{path} has a header but no rows.")
    # Some programs end each row with a delimiter, but not the header.
    if set(widths) == {len(names) + 1} and all(record.endswith(delimiter) for record in records):
        header, names = header + delimiter, [*names, ""]
    _check_widths(path, starts, widths, len(names), top)

    layout = Layout(header, records, starts, delimiter, newline, options.encoding, mark)
    skipped = {"above the header": top, "with no values": empty, "at the end": options.skip_footer}
    notes = [f"{path}: skipped {count} line(s) {where}." for where, count in skipped.items() if count]
    table = InputTable(str(path), _parse(records, names, delimiter), layout, notes)
    _check_for_totals(table)
    return table


def _read_lines(path: Path, encoding: str) -> list[str]:
    try:
        with path.open(encoding=encoding, newline="") as file:
            return file.readlines()
    except LookupError as error:
        raise UsageError(f"--encoding {encoding!r} is not a known text encoding.") from error
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not {encoding} text. Name its encoding, such as --encoding cp1252 or "
            "--encoding utf-16; save a workbook as CSV, and unpack an archive."
        ) from error


def _find_header(path: Path, lines: Sequence[str], label: str, options: ReadingOptions) -> tuple[int, str]:
    """The first line that names the label among other columns, and the delimiter under which it does."""
    given = MARK_NAMES.get(options.delimiter, options.delimiter)
    if len(given) > 1 or not given.isascii() or given in ('"', "\r", "\n"):
        raise UsageError(f"--delimiter must be one ASCII character, or 'tab', not {given!r}.")
    widest: list[str] = []
    for top in range(options.skip_rows, min(options.skip_rows + HEADER_SEARCH_LINES, len(lines))):
        if top and lines[top - 1].count('"') % 2 and top > options.skip_rows:
            continue  # the rest of a quoted cell
        splits = {
            each: next(csv.reader(lines[top : top + HEADER_SEARCH_LINES], delimiter=each))
            for each in given or DELIMITERS
        }
        named = {each: [name for name in names if name.strip()] for each, names in splits.items()}
        above, widest = widest, max(widest, *named.values(), key=len)
        fits = [
            each
            for each, names in named.items()
            if len(names) > 1 and fold_name(label) in map(fold_name, names)
        ]
        if len(fits) > 1:
            raise UsageError(f"{path}, line {top + 1}, splits at any of {fits}. Choose with --delimiter.")
        if fits and len(above) >= len(named[fits[0]]):
            # No title is as wide as the table: this may be a row that has the label's name as a value.
            raise UsageError(
                no_such_column(str(path), label, "--label", above)
                + f" If the header is line {top + 1}, pass --skip-rows {top}."
            )
        if fits:
            return top, fits[0]
    if len(widest) < 2:
        raise UsageError(
            f"{path} has no header with the label {label!r} and at least one more column. "
            "Check --delimiter, --encoding and --skip-rows."
        )
    raise UsageError(
        no_such_column(str(path), label, "--label", widest)
        + " If that is not its header, check --skip-rows, --delimiter and --encoding."
    )


def _rows(path: Path, lines: list[str], top: int, delimiter: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each record's line, text and fields. Table libraries let a stray quote swallow rows; this does not."""
    reader = csv.reader(islice(lines, top, None), delimiter=delimiter, strict=True)
    start = top
    try:
        for fields in reader:
            end = top + reader.line_num
            yield start + 1, "".join(lines[start:end]).rstrip("\r\n"), fields
            lines[start:end] = [""] * (end - start)  # or the file would be in memory twice
            start = end
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {start + 1}: a quote is not closed where its cell ends ({error}). "
            'Inside a quoted cell, write a quote as "".'
        ) from error


def _check_widths(path: Path, starts: Sequence[int], widths: Sequence[int], expected: int, top: int) -> None:
    for row, (start, width) in enumerate(zip(starts, widths, strict=True)):
        if width != expected:
            fix = "Quote cells that hold the delimiter (decimal commas too), or check --delimiter"
            if row == len(widths) - 1:
                fix = "The file may be cut short; if that line is a footer, pass --skip-footer 1"
            elif row == 0:
                fix += f"; if line {top + 1} is not the header, pass --skip-rows {top + 1}"
            raise UsageError(
                f"{path}, line {start}, has {width} cell(s), but the header has {expected}. {fix}."
            )


def _parse(records: Sequence[str], names: Sequence[str], delimiter: str) -> pa.Table:
    places = [str(place) for place in range(len(names))]
    parsing = pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string()))
    # In parts, so that a large file is not held in memory several times over.
    step = max(PART_BYTES * len(records) // sum(map(len, records)), 1)
    parts = []
    for start in range(0, len(records), step):
        # Arrow drops a byte-order mark at the very start, so an empty line goes first.
        text = "\n".join(["", *records[start : start + step], ""]).encode()
        reading = pyarrow.csv.ReadOptions(column_names=places, block_size=len(text) + 1, use_threads=False)
        parts.append(pyarrow.csv.read_csv(pa.BufferReader(text), reading, parsing, as_text))
    return pa.concat_tables(parts).rename_columns(names)


def _check_for_totals(table: InputTable) -> None:
    first = table.cells.column(0)
    last = first[-1].as_py()
    if TOTAL.fullmatch(fold(last)) and first.to_pylist().count(last) == 1:
        raise UsageError(
            f"{table.where(len(table) - 1)}, looks like a row of totals ({last!r}). "
            "Delete it, or pass --skip-footer 1."
        )
