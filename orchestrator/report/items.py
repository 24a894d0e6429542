"""What a report is made of. Each item gives its own files, and `templates/page.html` shows it."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.report.tables.table import ReportTable


@dataclass
class Picture:
    """A figure for a paper. The page shows it as an image, unless it belongs to a `Chart`."""

    stem: str
    caption: str
    inches: float
    #: By suffix: `pdf`, `png`, and for a figure of curves `csv`.
    contents: dict[str, bytes]

    def files(self) -> dict[str, bytes]:
        return {f"figures/{self.stem}.{suffix}": contents for suffix, contents in self.contents.items()}

    @cached_property
    def preview(self) -> str:
        """A lighter PNG for the page, in base 64."""
        image, lighter = Image.open(io.BytesIO(self.contents["png"])).convert("RGB"), io.BytesIO()
        image.quantize(method=Image.Quantize.FASTOCTREE).save(lighter, "png")
        return base64.b64encode(lighter.getvalue()).decode()


@dataclass
class Chart:
    """Curves that respond on the page, with the pictures that show them on paper."""

    caption: str
    #: What `templates/page.js` draws, one at a time.
    plots: Sequence[Mapping[str, Any]]
    pictures: Sequence[Picture]

    def files(self) -> dict[str, bytes]:
        return {path: contents for picture in self.pictures for path, contents in picture.files().items()}


@dataclass
class Listing:
    """A command, with the search space that it reads."""

    caption: str
    command: str
    path: str = ""
    space: str = ""

    def files(self) -> dict[str, bytes]:
        return {self.path: self.space.encode()} if self.path else {}


ReportItem = ReportTable | Picture | Chart | Listing


@dataclass
class Section:
    heading: str
    items: Sequence[ReportItem]
    #: A sentence for above the items.
    note: str = ""
    warnings: Sequence[str] = ()


@dataclass
class Chapter:
    """One task's part of a report, or the part that spans the tasks."""

    heading: str
    sections: Sequence[Section]
    #: The folder of its files within the report, with a slash; or nothing.
    prefix: str = ""
    task: TaskComparison | None = None

    def files(self) -> dict[str, bytes]:
        items = (item for section in self.sections for item in section.items)
        return {self.prefix + path: contents for item in items for path, contents in item.files().items()}
