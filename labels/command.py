"""`bisweep clean`. The help imports this module, so the heavy imports wait for `run`."""

import argparse
import json
import sys
from dataclasses import fields
from pathlib import Path

from bisweep.labels.options import ABSENT_CHOICES, ReadingOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a CSV, TSV or Parquet table with doubtful labels")
    add("--label", required=True, metavar="COLUMN", help="the column of labels")
    add("--trusted", type=Path, metavar="FILE", help="rows with the same columns, whose labels are right")
    add("--out", type=Path, required=True, metavar="FILE", help="gets FILE's rows and three more columns")
    add("--seed", type=int, default=0, help="for the models' random choices (default: 0)")
    add("--json", action="store_true", help="print the summary as JSON")

    add = parser.add_argument_group("columns and labels (the first five can be repeated)").add_argument
    add("--exclude", action="append", metavar="COLUMNS", help="leave these out")
    add("--categorical", action="append", metavar="COLUMNS", help="read these as categories")
    add("--numeric", action="append", metavar="COLUMNS", help="read these as numbers")
    add("--text", action="append", metavar="COLUMNS", help="read these as free text")
    add("--missing", action="append", metavar="VALUE", help="one more spelling of a missing number")
    add("--exact-labels", action="store_true", help="keep labels apart that differ in case or spaces")
    about = "for a class with no trusted row: stop (the default), take its labels as wrong, or keep it"
    add("--absent-classes", choices=ABSENT_CHOICES, help=about)

    add = parser.add_argument_group("text files").add_argument
    add("--encoding", help="such as cp1252 or utf-16 (default: utf-8)")
    add("--delimiter", metavar="CHARACTER", help="or 'tab' (default: the one that sets off the label's name)")
    add("--decimal", metavar="MARK", help="'.' or ',' (default: the one that the numbers show)")
    add("--skip-rows", type=int, metavar="N", help="lines to skip in FILE before looking for the header")
    add("--skip-footer", type=int, metavar="N", help="rows to skip at the end of FILE")


def run(arguments: argparse.Namespace) -> int:
    from pyarrow import default_memory_pool

    from bisweep.labels.encoding.dataset import encode
    from bisweep.labels.reading.files import output, read_tables, writer

    given = {each.name: getattr(arguments, each.name) for each in fields(ReadingOptions)}
    options = ReadingOptions(**{name: value for name, value in given.items() if value is not None})
    inputs = [path for path in (arguments.file, arguments.trusted) if path]
    with output(arguments.out, inputs) as partial:
        print(f"Reading {' and '.join(map(str, inputs))}", file=sys.stderr)
        table, trusted = read_tables(arguments.file, arguments.trusted, arguments.label, options)
        table.check_names_free()
        data = encode(table, trusted, arguments.label, options)
        write = writer(table, arguments.out.suffix.lower())
        del table, trusted
        default_memory_pool().release_unused()

        from bisweep.labels.cleaner import find
        from bisweep.labels.summary import added_columns, as_json, as_text

        print("Scoring each row with models that have not seen its label", file=sys.stderr)
        findings = find(data, arguments.seed)
        write(partial, added_columns(findings, data))
    summary = as_json(findings, len(data.classes.trusted), arguments.out)
    print(json.dumps(summary, allow_nan=False, default=str) if arguments.json else as_text(summary))
    return 0
