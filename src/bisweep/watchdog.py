"""Interrupts a run that has stopped making progress, and shows where it stood."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import IO, TypeVar

from bisweep import pauses

Item = TypeVar("Item")

STEP = "step"
#: An activity may take this many times as long as it ever has in this run, and at least so many seconds.
SLOWDOWN, LEAST_SECONDS = 30, 60.0
#: With nothing to go by: for a first step, between two oracle calls; and for loading, scoring or retraining.
FIRST_STEP_SECONDS, FIRST_OTHER_SECONDS = 300.0, 3600.0
#: The factor on those least times for a method that has stalled before, since it may well do so every time.
SUSPICION = 0.1
#: A worker that an interruption has not reached by then is ended.
GRACE_SECONDS = 10
#: What a worker leaves in its output as it ends itself.
LAST_WORDS = "bisweep: this worker ends, since"


class Stalled(BaseException):
    """Raised inside the code that hangs. It is no `Exception`, so that a handler there lets it through."""


class Watchdog:
    """Times one pack. It counts its own ticks, so that a process that was suspended has lost no time."""

    def __init__(
        self, seconds: float | None = None, *, suspicious: bool = False, crash_log: IO[str] | None = None
    ) -> None:
        """Take the user's limit in `seconds`, or 0 for none. With a `crash_log`, it may end the process."""
        self._seconds, self._crash_log = seconds, crash_log
        self._factor = SUSPICION if suspicious else 1.0
        self._slowest: dict[str, float] = {}
        self._activity, self._since, self._ticks = "set-up", pauses.clock(), 0
        self._reason = ""
        #: The passes that the present step has cost so far, and the most that it may.
        self.step_cost: Callable[[], float] = float
        self.dearest_step = float("inf")

    def begin(self, activity: str) -> None:
        """Note that the last activity has ended."""
        now = pauses.clock()
        if now - self._since > self._slowest.get(self._activity, -1.0):
            self._slowest[self._activity] = now - self._since
        self._activity, self._since, self._ticks = activity, now, 0

    def guard(self, items: Iterator[Item]) -> Iterator[Item]:
        """The items, with the making of each one watched."""
        while True:
            with self.watching():
                item = next(items, None)
            if item is None:
                return
            yield item

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Only the main thread can be interrupted, and someone in a debugger may pause as long as they like.
        in_main = threading.current_thread() is threading.main_thread()
        if self._seconds == 0 or not in_main or not hasattr(signal, "SIGALRM") or sys.gettrace():
            yield
            return
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[done], name="watchdog", daemon=True)
        before = signal.signal(signal.SIGALRM, self._interrupt)
        self._since, self._ticks = pauses.clock(), 0
        self._arm_last_resort()
        watcher.start()
        try:
            yield
        finally:
            done.set()
            self._reason = ""
            watcher.join()
            signal.signal(signal.SIGALRM, before or signal.SIG_DFL)
            if self._crash_log:
                faulthandler.cancel_dump_traceback_later()

    def _limit(self) -> float:
        if self._seconds:
            return self._seconds
        if self._activity in self._slowest:
            return max(self._factor * LEAST_SECONDS, SLOWDOWN * self._slowest[self._activity])
        return self._factor * (FIRST_STEP_SECONDS if self._activity == STEP else FIRST_OTHER_SECONDS)

    def _watch(self, done: threading.Event) -> None:
        cost, overdue = 0.0, 0
        while not done.wait(1):
            self._arm_last_resort()
            is_step, cost_before, cost = self._activity == STEP, cost, self.step_cost()
            is_first_and_busy = is_step and STEP not in self._slowest and cost != cost_before
            is_excused = pauses.COMPILING.is_set() or (is_first_and_busy and not self._seconds)
            self._ticks = 0 if is_excused else self._ticks + 1
            if is_step and cost > self.dearest_step:
                self._reason = f"one step costs more than the limit of {self.dearest_step:g} passes"
            elif self._ticks > self._limit():
                self._reason = (
                    f"its {self._activity} made no progress for {self._limit():.3g} s (see --stall-seconds)"
                )
            else:
                self._reason, overdue = "", 0
                continue
            if (overdue := overdue + 1) > GRACE_SECONDS and self._crash_log:
                print(f"{LAST_WORDS} {self._reason}", file=self._crash_log, flush=True)
                faulthandler.dump_traceback(self._crash_log)
                os._exit(1)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._reason and not sys.gettrace():
            raise Stalled(self._reason)

    def _arm_last_resort(self) -> None:
        """Set a timer that ends the process, even in native code that keeps the interpreter's lock."""
        if self._crash_log:
            seconds = self._limit() + 2 * GRACE_SECONDS
            faulthandler.dump_traceback_later(seconds, exit=True, file=self._crash_log)
