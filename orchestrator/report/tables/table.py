"""One table, as CSV, Markdown, LaTeX and HTML."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from bisweep.orchestrator.report import markup
from bisweep.orchestrator.report.tables.cells import Cell

#: A longer table is folded away on the page.
OPEN_ROWS = 60
#: A column with a longer text wraps.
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

    def files(self) -> dict[str, bytes]:
        texts = {"csv": self.csv(), "md": self.markdown(), "tex": self.latex()}
        return {f"tables/{self.stem}.{suffix}": text.encode() for suffix, text in texts.items()}

    def csv(self) -> str:
        """Each number in a column of its own, unrounded."""
        columns: list[list[str | float | None]] = []
        for index, name in enumerate(self.columns):
            cells = [row[index] for row in self.rows]
            if not self._is_numeric(index):
                texts = (cell if isinstance(cell, str) else cell.key for cell in cells)
                columns.append([markup.spreadsheet(text) for text in (name, *texts)])
                continue
            numbers = [cell.numbers if isinstance(cell, Cell) else {} for cell in cells]
            for suffix in dict.fromkeys(suffix for each in numbers for suffix in each):
                columns.append(
                    [markup.spreadsheet(f"{name} {suffix}"), *(each.get(suffix) for each in numbers)]
                )
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
        return text.getvalue()

    def markdown(self) -> str:
        rule = ["---:" if self._is_numeric(index) else "---" for index in range(len(self.columns))]
        header, *body = self._written(markup.markdown, "**%s**")
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))
        return f"{lines}\n{markup.markdown(self.caption)}\n"

    def latex(self) -> str:
        """A bare tabular, for `\\input` inside the author's own float."""
        header, *body = (" & ".join(row) + r" \\" for row in self._written(markup.latex, r"\textbf{%s}"))
        alignment = "".join("lr"[self._is_numeric(index)] for index in range(len(self.columns)))
        lines = [f"% {markup.latex(self.caption)}", r"% Needs \usepackage{booktabs}."]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header]
        for index, row in enumerate(body):
            lines += [r"\midrule", row] if index in (0, *self.rules) else [row]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def html(self, prefix: str = "") -> str:
        kinds = [self._html_class(index) for index in range(len(self.columns))]
        lines = []
        for index, row in enumerate(self._written(escape, "<b>%s</b>"), start=-1):
            tag = "th" if index < 0 else "td"
            cells = "".join(f"<{tag}{kind}>{text}</{tag}>" for kind, text in zip(kinds, row, strict=True))
            lines.append(
                f'<tr class="ruled">{cells}</tr>' if index in (0, *self.rules) else f"<tr>{cells}</tr>"
            )
        table = f'<div class="scrolls"><table id="{prefix}{self.stem}">' + "\n".join(lines) + "</table></div>"
        if self.folded or len(self.rows) > OPEN_ROWS:
            table = f"<details><summary>Show the table ({len(self.rows)} rows)</summary>{table}</details>"
        return table

    def _html_class(self, column: int) -> str:
        if self._is_numeric(column):
            return ' class="number"'
        texts = (cell if isinstance(cell := row[column], str) else cell.text for row in self.rows)
        return ' class="long"' * any(len(text) > _LONG_TEXT for text in texts)

    def _is_numeric(self, column: int) -> bool:
        return any(isinstance(cell := row[column], Cell) and cell.numbers for row in self.rows)

    def _written(self, quote: Callable[[str], str], bold: str) -> list[list[str]]:
        cells = [
            [Cell(cell) if isinstance(cell, str) else cell for cell in row]
            for row in (self.columns, *self.rows)
        ]
        return [[bold % quote(cell.text) if cell.bold else quote(cell.text) for cell in row] for row in cells]
