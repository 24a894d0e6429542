"""`bisweep clean`. The help imports this module, so the heavy imports wait for `run`."""

import argparse
import json
import logging
from dataclasses import fields
from pathlib import Path

from bisweep.labels.options import FORMER_LABEL, ReadingOptions

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a CSV, TSV or Parquet table with doubtful labels")
    add("--label", required=True, metavar="COLUMN", help="the column of labels")
    add("--trusted", type=Path, metavar="FILE", help="rows with the same columns, whose labels are right")
    add("--out", type=Path, required=True, metavar="FILE", help="gets FILE's rows and three more columns")
    add("--overwrite", action="store_true", help="replace --out even if someone has changed it")
    add("--seed", type=int, default=0, help="for the models' random choices (default: 0)")
    add("--json", action="store_true", help="print the summary as JSON")
    reading = parser.add_argument_group("how to read the table (the first five can be repeated)")
    for option in fields(ReadingOptions):
        reading.add_argument(f"--{option.name.replace('_', '-')}", **option.metadata)


def run(arguments: argparse.Namespace) -> int:
    from pyarrow import default_memory_pool

    from bisweep.labels.cleaner import find
    from bisweep.labels.encoding.dataset import encode
    from bisweep.labels.output import output, sample_path, writer
    from bisweep.labels.reading.files import read_tables
    from bisweep.labels.summary import added_columns, as_json, as_text

    given = {option.name: getattr(arguments, option.name) for option in fields(ReadingOptions)}
    options = ReadingOptions(**{name: value for name, value in given.items() if value is not None})
    inputs, out, sample = [path for path in (arguments.file, arguments.trusted) if path], arguments.out, None
    with output(out, inputs, arguments.overwrite) as partial:
        logger.info("Reading %s", " and ".join(map(str, inputs)))
        table, trusted = read_tables(arguments.file, arguments.trusted, arguments.label, options)
        table.check_names_free()
        data, write = encode(table, trusted, arguments.label, options), writer(table, out)
        del table, trusted
        default_memory_pool().release_unused()
        logger.info("Scoring each row with models that have not seen its label")
        findings = find(data, arguments.seed)
        write(partial, range(len(findings.flagged)), added_columns(findings, data))
    if len(findings.sample):
        with output(sample := sample_path(out, inputs), inputs) as partial:
            write(partial, findings.sample, {FORMER_LABEL: data.classes.as_given.take(findings.sample)})
    summary = as_json(findings, len(data.classes.trusted), out, sample)
    print(json.dumps(summary, allow_nan=False, default=str) if arguments.json else as_text(summary))
    return 0
