"""Keeps the time of tracing and compiling apart, so that neither a run's clock nor the watchdog counts it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

#: Linux gives a thread's nanoseconds on a core, and then those in the queue for one.
_SCHEDULE = Path("/proc/thread-self/schedstat")
_HAS_SCHEDULE = _SCHEDULE.exists()


class Pauses:
    def __init__(self) -> None:
        self._seconds = self._queued = 0.0
        #: Whether a compiler is at work, which may take any time.
        self.is_compiling = False

    def clock(self) -> float:
        """A clock in seconds that stands still during a pause."""
        return time.perf_counter() - self._seconds

    def queued(self) -> float:
        """The seconds for which this thread has waited for a core, outside the pauses."""
        return (int(_SCHEDULE.read_bytes().split()[1]) / 1e9 if _HAS_SCHEDULE else 0.0) - self._queued

    @contextmanager
    def paused(self) -> Iterator[None]:
        clock, queued = self.clock(), self.queued()
        try:
            yield
        finally:
            self.is_compiling = False
            self._queued += self.queued() - queued
            self._seconds += self.clock() - clock


PAUSES = Pauses()
