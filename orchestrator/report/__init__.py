"""Draws a `Comparison` as a page, tables and figures, and tests nothing. Start reading at `sections.py`."""

from typing import TYPE_CHECKING

from bisweep.lazy import lazy_exports

if TYPE_CHECKING:
    from bisweep.orchestrator.analysis.verdict import judge
    from bisweep.orchestrator.report.writer import write

__all__ = ["judge", "write"]
__getattr__ = lazy_exports("bisweep.orchestrator", {"judge": "analysis.verdict", "write": "report.writer"})
