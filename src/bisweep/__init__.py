"""Compare bilevel optimisation methods fairly, in one command."""

from pathlib import Path
from typing import TYPE_CHECKING

from bisweep import log  # noqa: F401
from bisweep.lazy import lazy_exports

if TYPE_CHECKING:
    from bisweep.labels import clean
    from bisweep.methods import solve
    from bisweep.orchestrator import compare, run, sweep

if Path(__file__).with_name("tasks").is_file():  # a checkout without links, where git writes them as files
    __path__.append(str(Path(__file__).parents[2]))

__version__ = "0.3.0"
__all__ = ["clean", "compare", "run", "solve", "sweep"]
__getattr__ = lazy_exports(
    __name__,
    {
        "clean": "labels",
        "compare": "orchestrator",
        "run": "orchestrator",
        "solve": "methods",
        "sweep": "orchestrator",
    },
)
