"""CSV and TSV files. Every cell is read as text; what it means is settled later."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from bisweep.errors import UsageError
from bisweep.labels.options import MARK_NAMES, MAX_BYTES, ReadingOptions
from bisweep.labels.reading.table import InputTable, Layout, check_size, fold, fold_name, no_such_column

DELIMITERS, HEADER_SEARCH_LINES = ",;\t|", 50
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?")


def read_delimited(path: Path, label: str, options: ReadingOptions) -> InputTable:
    try:
        with path.open(encoding=options.encoding, newline="") as file:
            lines = file.readlines()
    except LookupError as error:
        raise UsageError(f"--encoding {options.encoding!r} is not a known text encoding.") from error
    except UnicodeError as error:
        fix = "Pass --encoding cp1252, utf-16 or another; save a workbook as CSV, and unpack an archive."
        raise UsageError(f"{path} is not {options.encoding} text. {fix}") from error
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
    kept, empty = [], 0
    for start, record, fields in rows:
        if fields == names:
            raise UsageError(f"{path}, line {start}, repeats the header. Delete that line.")
        if any(field.strip() for field in fields):
            kept.append((start, record, pa.array(fields, pa.string())))
        else:
            empty += 1
    if len(kept) <= options.skip_footer:
        raise UsageError(f"{path} has a header but no rows.")
    starts, records, cells = zip(*kept[: len(kept) - options.skip_footer], strict=True)
    del kept
    # Some programs end each row with a delimiter, but not the header.
    if set(map(len, cells)) == {len(names) + 1} and all(record.endswith(delimiter) for record in records):
        header, names = header + delimiter, [*names, ""]
    _check_widths(path, starts, [*map(len, cells)], len(names), top)
    cells = pa.concat_arrays(cells)
    columns = [cells.take(np.arange(place, len(cells), len(names))) for place in range(len(names))]

    layout = Layout(mark + header, records, starts, delimiter, newline, options.encoding)
    skipped = {"above the header": top, "with no values": empty, "at the end": options.skip_footer}
    notes = [f"{path}: skipped {count} line(s) {where}." for where, count in skipped.items() if count]
    table = InputTable(str(path), pa.table(columns, names=names), layout, notes)
    if TOTAL.fullmatch(fold(last := columns[0][-1].as_py())) and columns[0].to_pylist().count(last) == 1:
        where = table.where(len(table) - 1)
        raise UsageError(f"{where}, looks like totals ({last!r}). Delete it, or pass --skip-footer 1.")
    return table


def _find_header(path: Path, lines: Sequence[str], label: str, options: ReadingOptions) -> tuple[int, str]:
    """The first line that names the label among other columns, and the delimiter under which it does."""
    given = MARK_NAMES.get(options.delimiter, options.delimiter)
    if len(given) > 1 or not given.isascii() or given in ('"', "\r", "\n"):
        raise UsageError(f"--delimiter must be one ASCII character, or 'tab', not {given!r}.")
    widest: list[str] = []
    key = fold_name(label)
    for top in range(options.skip_rows, min(options.skip_rows + HEADER_SEARCH_LINES, len(lines))):
        if top and lines[top - 1].count('"') % 2 and top > options.skip_rows:
            continue  # the rest of a quoted cell
        ahead = lines[top : top + HEADER_SEARCH_LINES]
        splits = {mark: next(csv.reader(ahead, delimiter=mark)) for mark in given or DELIMITERS}
        named = {mark: [name for name in names if name.strip()] for mark, names in splits.items()}
        above, widest = widest, max(widest, *named.values(), key=len)
        fits = [mark for mark, names in named.items() if len(names) > 1 and key in map(fold_name, names)]
        if len(fits) > 1:
            raise UsageError(f"{path}, line {top + 1}, splits at any of {fits}. Choose with --delimiter.")
        if fits and len(above) >= len(named[fits[0]]):
            # No title is as wide as the table: this may be a row that has the label's name as a value.
            fix = f" If the header is line {top + 1}, pass --skip-rows {top}."
            raise UsageError(no_such_column(str(path), label, "--label", above) + fix)
        if fits:
            return top, fits[0]
    fix = "check --skip-rows, --delimiter and --encoding."
    if len(widest) < 2:
        raise UsageError(f"{path} has no header with the label {label!r} and another column: {fix}")
    raise UsageError(f"{no_such_column(str(path), label, '--label', widest)} If that is no header, {fix}")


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
        fault = f"{path}, line {start + 1}: a quote is not closed where its cell ends ({error})."
        raise UsageError(f'{fault} Inside a quoted cell, write a quote as "".') from error


def _check_widths(path: Path, starts: Sequence[int], widths: Sequence[int], expected: int, top: int) -> None:
    for row, (start, width) in enumerate(zip(starts, widths, strict=True)):
        if width != expected:
            fix = "Quote cells that hold the delimiter (decimal commas too), or check --delimiter"
            if row == len(widths) - 1:
                fix = "The file may be cut short; if that line is a footer, pass --skip-footer 1"
            elif row == 0:
                fix += f"; if line {top + 1} is not the header, pass --skip-rows {top + 1}"
            raise UsageError(f"{path}, line {start}, has {width} cell(s); the header has {expected}. {fix}.")
