"""One table, as CSV, Markdown and LaTeX."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from bisweep.orchestrator.report import markup
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell
from bisweep.orchestrator.report.tables.latex import tabulars

#: On the page, a column with a longer text wraps.
_LONG_TEXT = 48

Rows = list[list[str | Cell]]


@dataclass
class ReportTable:
    stem: str
    caption: str
    columns: Sequence[str]
    #: A plain string is a name, or other text that may be a user's.
    rows: Sequence[Sequence[str | Cell]]
    #: The rows above which a rule is drawn.
    rules: Sequence[int] = ()
    folded: bool = False
    #: How many of the last columns only the CSV file has.
    csv_only: int = 0

    @cached_property
    def shown(self) -> list[list[Cell]]:
        """The cells that people read, with the headings first. A column with nothing in it is left out."""
        rows = [
            [Cell(cell) if isinstance(cell, str) else cell for cell in row]
            for row in (self.columns, *self.rows)
        ]
        filled = [
            any(cell.text not in ("", EMPTY.text) for cell in cells) for _, *cells in zip(*rows, strict=True)
        ]
        return [list(compress(row[: len(row) - self.csv_only], filled)) for row in rows]

    @cached_property
    def kinds(self) -> list[str]:
        """For each column shown: `number`, `name` for the first of text, and `long` or `text` for others."""
        kinds: list[str] = []
        for _, *cells in zip(*self.shown, strict=True):
            if any(cell.numbers for cell in cells):
                kinds.append("number")
            elif "name" not in kinds:
                kinds.append("name")
            else:
                kinds.append("long" if any(len(cell.text) > _LONG_TEXT for cell in cells) else "text")
        return kinds

    def files(self) -> dict[str, bytes]:
        texts = {".csv": self.csv(), ".md": self.markdown()}
        for part, text in enumerate(tabulars(self.caption, self.shown, self.kinds, self.rules), start=1):
            texts[".tex" if part == 1 else f"-{part}.tex"] = text
        return {f"tables/{self.stem}{ending}": text.encode() for ending, text in texts.items()}

    def csv(self) -> str:
        """Return the table with each number in a column of its own, unrounded."""
        columns: list[list[str | float | None]] = []
        for name, *cells in zip(self.columns, *self.rows, strict=True):
            numbers = [cell.numbers if isinstance(cell, Cell) else {} for cell in cells]
            for suffix in dict.fromkeys(suffix for own in numbers for suffix in own):
                heading = markup.spreadsheet(f"{name} {suffix}")
                columns.append([heading, *(own.get(suffix) for own in numbers)])
            if not any(numbers):
                texts = (cell if isinstance(cell, str) else cell.key for cell in cells)
                columns.append([markup.spreadsheet(text) for text in (name, *texts)])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
        return text.getvalue()

    def markdown(self) -> str:
        header, *body = (
            [("**%s**" if cell.bold else "%s") % markup.markdown(cell.text) for cell in row]
            for row in self.shown
        )
        rule = ["---:" if kind == "number" else "---" for kind in self.kinds]
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))
        return f"{lines}\n{markup.markdown(self.caption)}\n"
