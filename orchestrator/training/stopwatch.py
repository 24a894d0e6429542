"""Times training, so that neither compiling nor other work on the machine counts."""

import torch

from bisweep import pauses


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started, self._queued = pauses.clock(), pauses.queued()

    def elapsed(self) -> float:
        """The wall time so far. It is cheap enough to ask at every step."""
        return pauses.clock() - self._started

    def seconds(self) -> float:
        """The time so far, once a GPU has caught up, or less that which was spent waiting for a core."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            return self.elapsed()
        queued = pauses.queued() - self._queued
        return self.elapsed() - queued
