"""A user's table as the ordinary hyper-cleaning task. Every command imports this: keep pandas out."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bisweep.labels.options import ABSENT_CHOICES, COLUMN_OPTIONS, ReadingOptions
from bisweep.methods import UsageError, setting
from bisweep.tasks import TASKS
from bisweep.tasks.cache import checksum
from bisweep.tasks.cleaning.data import Split, Splits
from bisweep.tasks.cleaning.task import CleaningTask


def deal(labels: Tensor, parts: int, seed: int) -> list[Tensor]:
    """Row numbers in `parts` random piles, with each class spread evenly over them."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    return [by_class[part::parts] for part in range(parts)]


def _take(split: Split, rows: Any) -> Split:
    return Split(split.features[rows], split.labels[rows])


@TASKS.register("cleaning-table")
@dataclass(frozen=True)
class CleaningTable(CleaningTask):
    """Hyper-cleaning of your own table; its trusted rows give validation 1, validation 2 and test."""

    file: str = setting("", "the CSV, TSV or Parquet file with doubtful labels")
    label: str = setting("", "the column of labels")
    trusted: str = setting("", "a file with the same columns, whose labels are right")
    exclude: str = setting("", "columns to leave out, joined by commas")
    categorical: str = setting("", "columns to read as categories, joined by commas")
    numeric: str = setting("", "columns to read as numbers, joined by commas")
    text: str = setting("", "columns to read as free text, joined by commas")
    missing: str = setting("", "more spellings of a missing number, joined by commas")
    exact_labels: bool = setting(False, "keep labels apart that differ in case or spaces")
    absent_classes: str = setting("refuse", "for a class with no trusted row", choices=ABSENT_CHOICES)
    decimal: str = setting("", "the decimal mark, . or ,, if the numbers leave it open")
    delimiter: str = setting("", "one character, or tab, if the header leaves it open")
    encoding: str = setting("utf-8", "the encoding of text files")
    skip_rows: int = setting(0, "lines to skip before looking for the header", at_least=0)
    skip_footer: int = setting(0, "rows to skip at the end of `file`", at_least=0)
    #: Filled by `prepare`. They travel with the task, since workers need not see the files.
    _checksum: str = field(default="", repr=False)
    _parts: Any = field(default=None, repr=False, compare=False)

    def prepare(self) -> str:
        if not self._checksum:
            *splits, _ = parts = self._read()
            tensors = (tensor for split in splits for tensor in (split.features, split.labels))
            vars(self).update(_parts=parts, _checksum=checksum(*tensors))
        return self._checksum

    def splits(self, seed: int) -> Splits:
        self.prepare()
        doubtful, validation, _, classes = self._parts
        first, second = (_take(validation, part) for part in deal(validation.labels, 2, seed))
        return Splits(doubtful, first, second, classes)

    def test_split(self) -> Split:
        self.prepare()
        return self._parts[2]

    def predictor(self, learner: Any, row: int) -> None:  # type: ignore[override]
        """Give no model: it takes encoded features, and so could not be used on the table's own rows."""

    def _read(self) -> tuple[Split, Split, Split, int]:
        from bisweep.labels.encoding.dataset import encode
        from bisweep.labels.reading.files import read_tables

        unset = [f"--set task.{name}=..." for name in ("file", "label", "trusted") if not getattr(self, name)]
        if unset:
            raise UsageError(f"{self.name} needs {' and '.join(unset)}")
        values = {option.name: getattr(self, option.name) for option in fields(ReadingOptions)}
        values |= {name: [values[name]] if values[name] else [] for name in COLUMN_OPTIONS}
        options = replace(ReadingOptions(**values), missing=self.missing.split(","))
        try:
            tables = read_tables(Path(self.file), Path(self.trusted), self.label, options)
            data = encode(*tables, self.label, options)
        except UsageError as error:
            hint = " (Here an option such as --skip-rows N is --set task.skip_rows=N.)"
            raise UsageError(f"{error}{hint if '--' in str(error) else ''}") from error

        doubtful = _take(Split(*map(torch.from_numpy, (data.features, data.classes.given))), data.in_doubt)
        trusted = Split(*map(torch.from_numpy, (data.features[len(data.twins) :], data.classes.trusted)))
        first, second, test = deal(trusted.labels, 3, seed=0)
        validation = _take(trusted, torch.cat([first, second]))
        return doubtful, validation, _take(trusted, test), len(data.classes.names)
