"""Searching, scheduling, tracking, selection and reports.

The exports load on first use, so that the command line starts without torch, Ray or MLflow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bisweep.orchestrator.driver import sweep
    from bisweep.orchestrator.execution.trainable import trainable
    from bisweep.orchestrator.record.results import Results
    from bisweep.orchestrator.training.single import run

__all__ = ["Results", "run", "sweep", "trainable"]
_MODULES = {
    "Results": "record.results",
    "run": "training.single",
    "sweep": "driver",
    "trainable": "execution.trainable",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
