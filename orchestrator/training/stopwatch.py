"""Times training, so that other work on the machine does not count."""

import time
from pathlib import Path

import torch

#: Linux gives a thread's nanoseconds on a core, and then those in the queue for one.
_SCHEDULE = Path("/proc/thread-self/schedstat")
_HAS_SCHEDULE = _SCHEDULE.exists()


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started, self._queued = time.perf_counter(), _seconds_queued()

    def elapsed(self) -> float:
        """The wall time so far. It is cheap enough to ask at every step."""
        return time.perf_counter() - self._started

    def seconds(self) -> float:
        """The time so far, once a GPU has caught up, or less that which was spent waiting for a core."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            return self.elapsed()
        queued = _seconds_queued() - self._queued
        return self.elapsed() - queued


def _seconds_queued() -> float:
    return int(_SCHEDULE.read_bytes().split()[1]) / 1e9 if _HAS_SCHEDULE else 0.0
