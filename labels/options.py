"""How a table is to be read, and how large it may be. The command's help imports this, so it stays light."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

#: Cells are rows times columns, as read and again as encoded.
MAX_BYTES, MAX_ROWS, MAX_CELLS = 2**30, 1_000_000, 60_000_000
ADDED_COLUMNS = ("suspicion", "flagged", "suggested_label")
#: A trusted file's optional column, with each row's label as the table had it before it was checked.
FORMER_LABEL = "label_before_check"
WRITTEN_COLUMNS = (*ADDED_COLUMNS, FORMER_LABEL)
#: For places where the character itself is awkward to type.
MARK_NAMES = {"point": ".", "comma": ",", "semicolon": ";", "tab": "\t", r"\t": "\t"}
COLUMN_OPTIONS = ("exclude", "categorical", "numeric", "text")
ABSENT_CHOICES = ("refuse", "wrong", "keep")


def _option(default: Any, about: str, **for_argparse: Any) -> Any:
    return field(default=default, metadata={"help": about, **for_argparse})


@dataclass(frozen=True)
class ReadingOptions:
    """The options of `bisweep clean`, and settings of `cleaning-table`. Empty means: work it out, or ask."""

    exclude: Sequence[str] = _option((), "columns to leave out", action="append", metavar="COLUMNS")
    categorical: Sequence[str] = _option((), "columns of categories", action="append", metavar="COLUMNS")
    numeric: Sequence[str] = _option((), "columns of numbers", action="append", metavar="COLUMNS")
    text: Sequence[str] = _option((), "columns of free text", action="append", metavar="COLUMNS")
    missing: Sequence[str] = _option((), "a spelling of a missing number", action="append", metavar="VALUE")
    exact_labels: bool = _option(False, "let case and spaces tell labels apart", action="store_true")
    absent_classes: str = _option("refuse", "for a class with no trusted row", choices=ABSENT_CHOICES)
    decimal: str = _option("", "'.' or ',', if the numbers leave the decimal mark open", metavar="MARK")
    delimiter: str = _option("", "one character, or 'tab', if the header leaves it open", metavar="CHARACTER")
    encoding: str = _option("utf-8", "of text files, such as cp1252 or utf-16, if it is not utf-8")
    skip_rows: int = _option(0, "lines to skip above the table's header", type=int, metavar="N")
    skip_footer: int = _option(0, "rows to skip at the end of the table", type=int, metavar="N")
