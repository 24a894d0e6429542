"""Searching, scheduling, tracking, selection and reports. Start reading at `driver.py`."""

from typing import TYPE_CHECKING

from bisweep.lazy import lazy_exports

if TYPE_CHECKING:
    from bisweep.orchestrator.comparison import compare
    from bisweep.orchestrator.driver import sweep
    from bisweep.orchestrator.execution.adoption import finish
    from bisweep.orchestrator.execution.trainable import trainable
    from bisweep.orchestrator.record.results import Results
    from bisweep.orchestrator.training.single import run

__all__ = ["Results", "compare", "finish", "run", "sweep", "trainable"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Results": "record.results",
        "compare": "comparison",
        "finish": "execution.adoption",
        "run": "training.single",
        "sweep": "driver",
        "trainable": "execution.trainable",
    },
)
