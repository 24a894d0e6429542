"""Sets a table in LaTeX so that it fits a page, with no package but booktabs.

Long texts are folded, and the type is made one size smaller if that is enough. Columns that still do not fit
go to a second tabular below the first, and rows that do not fit to a second file.
"""

import textwrap
from collections.abc import Iterator, Sequence

from bisweep.orchestrator.report.captions import TEXT_TEMPLATES
from bisweep.orchestrator.report.markup import latex, one_line
from bisweep.orchestrator.report.tables.cells import Cell

#: In points, for `\small` in a 10 pt document: a page of 6.75 in, and the room between two columns.
_PAGE, _GAP = 487, 7
#: The width of a text in `\footnotesize`, where that in `\small` is 1.
_SMALLER = 0.92
#: The lines of 11 pt that leave room for a caption on a page of 9 in.
_MOST_LINES = 52
#: Where a text is folded, by the kind of its column.
_WIDEST = {"number": 130, "name": 130, "text": 130, "long": 190}
_NARROW_HEADING = 45
#: The widths of Computer Modern's characters, about. Any other is taken to be as wide as a ±.
_WIDTHS = dict.fromkeys("0123456789abcdeghknopquvxyz_", 4.75) | dict.fromkeys(" .,:;()[]-fijlrst", 3.3)
_WIDTHS |= dict.fromkeys("MW", 9.5)


def tabulars(
    caption: str, cells: Sequence[Sequence[Cell]], kinds: Sequence[str], rules: Sequence[int]
) -> Iterator[str]:
    """Yield the text of each file. The first row of `cells` has the headings."""
    columns, widths = _columns(cells, kinds, _WIDEST["text"])
    if sum(widths) > _PAGE:
        columns, widths = _columns(cells, kinds, _NARROW_HEADING)
    smaller = [_GAP + _SMALLER * (width - _GAP) for width in widths]
    if is_smaller := sum(smaller) <= _PAGE < sum(widths):
        widths = smaller
    # The columns up to the one that names the row are in every tabular.
    repeated = kinds.index("name") + 1
    groups = _packed(widths[repeated:], _PAGE - sum(widths[:repeated]))
    blocks = [[*range(repeated), *(repeated + index for index in group)] for group in groups]
    heading_lines, *heights = (max(map(len, row)) for row in zip(*columns, strict=True))
    at_once = max(1, _MOST_LINES // (heading_lines + max(heights, default=0) + 2))
    pages = [blocks[start : start + at_once] for start in range(0, len(blocks), at_once)]
    parts = [
        (own, rows) for own in pages for rows in _packed(heights, _MOST_LINES / len(own) - heading_lines - 2)
    ]
    table = {"caption": caption, "cells": cells, "columns": columns, "kinds": kinds, "rules": rules}
    template = TEXT_TEMPLATES.get_template("table.tex")
    for number, (own, rows) in enumerate(parts, start=1):
        part = {"blocks": own, "rows": rows, "is_last": number == len(parts)}
        yield template.render(table | part, latex=latex, is_smaller=is_smaller)


def _columns(
    cells: Sequence[Sequence[Cell]], kinds: Sequence[str], heading_width: float
) -> tuple[list[list[list[str]]], list[float]]:
    """Return the lines of each column's cells, and its width. A heading may be as wide as its cells, too."""
    columns, widths = [], []
    for (heading, *own), kind in zip(zip(*cells, strict=True), kinds, strict=True):
        lines = [_folded(cell.text, _WIDEST[kind]) for cell in own]
        width = max((_width(line) for cell in lines for line in cell), default=0)
        width *= 1.15 if any(cell.bold for cell in own) else 1
        columns.append([_folded(heading.text, max(width, heading_width)), *lines])
        widths.append(_GAP + max(width, *map(_width, columns[-1][0])))
    return columns, widths


def _packed(sizes: Sequence[float], room: float) -> list[list[int]]:
    """Cut the indices of `sizes` into runs that each fit the `room`."""
    runs: list[list[int]] = [[]]
    for index, size in enumerate(sizes):
        if runs[-1] and size + sum(sizes[earlier] for earlier in runs[-1]) > room:
            runs.append([])
        runs[-1].append(index)
    return runs


def _folded(text: str, points: float) -> list[str]:
    """Return the text in lines of about so many points. A word is broken only if it is very long."""
    if _width(text := one_line(text)) <= points:
        return [text]
    longest_word = min(13, max(map(len, text.split())))
    return textwrap.wrap(text, max(longest_word, int(len(text) * points / _width(text))))


def _width(text: str) -> float:
    return sum(_WIDTHS.get(character, 7.7) for character in text)
