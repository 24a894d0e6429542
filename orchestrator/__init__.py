"""Searching, scheduling, tracking, selection and reports. Start reading at `commands/sweep.py`."""

from typing import TYPE_CHECKING

from bisweep.lazy import lazy_exports

if TYPE_CHECKING:
    from bisweep.orchestrator.analysis.results import Results
    from bisweep.orchestrator.commands.compare import compare
    from bisweep.orchestrator.commands.run import run
    from bisweep.orchestrator.commands.sweep import sweep
    from bisweep.orchestrator.commands.trainable import trainable
    from bisweep.orchestrator.commands.tune_bridge import finish

__all__ = ["Results", "compare", "finish", "run", "sweep", "trainable"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Results": "analysis.results",
        "compare": "commands.compare",
        "finish": "commands.tune_bridge",
        "run": "commands.run",
        "sweep": "commands.sweep",
        "trainable": "commands.trainable",
    },
)
