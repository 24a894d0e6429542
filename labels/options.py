"""How a table is to be read, and how large it may be. The command's help imports this, so it stays light."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_BYTES = 2**30
MAX_ROWS = 1_000_000
#: Rows times columns, as read and again as encoded.
MAX_CELLS = 60_000_000
MAX_FEATURES = 8192
MAX_CLASSES = 200
MAX_ROWS_TIMES_CLASSES = 10_000_000

ADDED_COLUMNS = ("suspicion", "flagged", "suggested_label")
#: For places where the character itself is awkward to type.
MARK_NAMES = {"point": ".", "comma": ",", "semicolon": ";", "tab": "\t", r"\t": "\t"}
COLUMN_OPTIONS = ("exclude", "categorical", "numeric", "text")
ABSENT_CHOICES = ("refuse", "wrong", "keep")


@dataclass(frozen=True)
class ReadingOptions:
    """Each field is an option of `bisweep clean`. An empty text means: work it out, or ask."""

    exclude: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    missing: Sequence[str] = ()
    exact_labels: bool = False
    absent_classes: str = "refuse"
    decimal: str = ""
    delimiter: str = ""
    encoding: str = "utf-8"
    skip_rows: int = 0
    skip_footer: int = 0
    text: Sequence[str] = ()
