"""`bisweep report`: a verdict, figures, tables and winning settings. Start reading at `writer.py`."""

from typing import TYPE_CHECKING

from bisweep.lazy import lazy_exports

if TYPE_CHECKING:
    from bisweep.orchestrator.report.verdict import judge
    from bisweep.orchestrator.report.writer import write

__all__ = ["judge", "write"]
__getattr__ = lazy_exports(__name__, {"judge": "verdict", "write": "writer"})
