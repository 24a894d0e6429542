"""The command line."""

from bisweep.orchestrator.cli.parser import program

__all__ = ["program"]
