"""What a report is made of. Each item gives its own files, and its own part of the page."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

from bisweep.orchestrator.report.tables.table import ReportTable


@dataclass
class Picture:
    stem: str
    caption: str
    inches: float
    pdf: bytes
    png: bytes
    #: A lighter PNG, for the page.
    preview: bytes

    def files(self) -> dict[str, bytes]:
        return {f"figures/{self.stem}.pdf": self.pdf, f"figures/{self.stem}.png": self.png}

    def html(self) -> str:
        source = f"data:image/png;base64,{base64.b64encode(self.preview).decode()}"
        return f'<img alt="{escape(self.caption)}" src="{source}">'


@dataclass
class Listing:
    """A command, with the search space that it reads."""

    caption: str
    command: str
    path: str = ""
    space: str = ""

    def files(self) -> dict[str, bytes]:
        return {self.path: self.space.encode()} if self.path else {}

    def html(self) -> str:
        space = f"<details><summary>{self.path}</summary><pre>{escape(self.space)}</pre></details>"
        return f"<pre>{escape(self.command)}</pre>" + (space if self.path else "")


ReportItem = ReportTable | Picture | Listing


@dataclass
class Section:
    heading: str
    items: Sequence[ReportItem]
    warnings: Sequence[str] = ()
    #: A sentence for above the items.
    note: str = ""


@dataclass
class Chapter:
    """One task's part of a report, or the part that spans the tasks."""

    heading: str
    sections: Sequence[Section]
    #: The folder of its files within the report, with a slash; or nothing.
    prefix: str = ""
    facts: Mapping[str, str] = field(default_factory=dict)

    def files(self) -> dict[str, bytes]:
        items = (item for section in self.sections for item in section.items)
        return {self.prefix + path: contents for each in items for path, contents in each.files().items()}
