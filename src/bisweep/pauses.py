"""Keeps the time of tracing and compiling apart, so that neither a run's clock nor the watchdog counts it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

#: Linux gives a thread's nanoseconds on a core, and then those in the queue for one.
_SCHEDULE = Path("/proc/thread-self/schedstat")
#: This thread's seconds in pauses, and those of them for which it waited for a core.
_PAUSED = ContextVar("paused", default=(0.0, 0.0))
#: Set within a pause while a compiler is at work, which may take any time.
COMPILING = threading.Event()


def clock() -> float:
    """A clock in seconds that stands still during a pause."""
    return time.perf_counter() - _PAUSED.get()[0]


def queued() -> float:
    """The seconds for which this thread has waited for a core, outside the pauses."""
    return int(_SCHEDULE.read_bytes().split()[1]) / 1e9 - _PAUSED.get()[1] if _SCHEDULE.exists() else 0.0


@contextmanager
def paused() -> Iterator[None]:
    clock_before, queued_before = clock(), queued()
    try:
        yield
    finally:
        COMPILING.clear()
        seconds, waited = _PAUSED.get()
        _PAUSED.set((seconds + clock() - clock_before, waited + queued() - queued_before))
