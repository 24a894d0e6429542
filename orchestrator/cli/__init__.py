"""The command line."""

from bisweep.orchestrator.cli.parser import main, program

__all__ = ["main", "program"]
