"""Errors that are the user's to put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """A mistake in what was asked for. The command line shows the message alone, and exits 2."""


class UnknownName(UsageError, KeyError):
    """A name that is not among the known ones; suggests the nearest."""

    def __init__(self, kind: str, name: object, known: Iterable[str]) -> None:
        super().__init__(kind, name, sorted(known))

    def __str__(self) -> str:
        kind, name, known = self.args
        nearest = get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        return f"unknown {kind} {name!r}.{hint} Known: {', '.join(known) or 'none'}"


class ObjectiveError(UsageError):
    """A user's f, g or projection misbehaved."""


class NeedsGpu(ObjectiveError):
    """A user's code failed with words that ask for CUDA."""


class SweepStopped(RuntimeError):
    """The sweep cannot go on for now, through no fault of a trial. The same command resumes it."""
