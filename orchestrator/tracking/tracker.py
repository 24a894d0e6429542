"""Keeps MLflow in step with the ledger, from a thread, so that a slow or absent server holds nothing up."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

from bisweep.errors import SweepStopped
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking.store import Store, is_outage

if TYPE_CHECKING:
    from bisweep.orchestrator.tracking.mirror import Mirror

Answer = TypeVar("Answer")

SYNC_SECONDS = 1.0
#: Ray needs the interpreter for about this long to launch its processes. After that it only waits for them.
HEAD_START_SECONDS = 0.5
#: How long the sweep waits for a server that it needs, before it stops and leaves the rest to a resume.
SERVER_PATIENCE_SECONDS = 900.0
#: For the folder's own store, and for a refusal, which a fresh look at the server may yet mend.
SHORT_PATIENCE_SECONDS = 5.0
#: How long a sweep that has stopped waits for MLflow. The same command sends what is left.
CLOSING_SECONDS = 3.0
#: A server stores tens of runs a second, so fewer than this are not worth a mention.
NOTABLE_BACKLOG = 50


class Tracker:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store = store
        self._ledger = ledger
        self._mirror: Mirror | None = None
        self._lock = threading.Lock()
        self._opened = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="tracker", daemon=True)
        #: Why the last attempt failed; None while MLflow is keeping up.
        self.trouble: str | None = None
        self._is_away = False
        self._to_import: list[str] = []
        self.warnings: list[str] = []

    def start(self) -> Callable[[], object]:
        """Import MLflow and Tune, and open the database, in the background while Ray starts.

        Returns a function that waits for that. Call it before importing Tune, since two threads must not
        import pandas at once.
        """
        self._thread.start()
        return self._opened.wait

    def expect_models(self) -> None:
        """Have torch's exporter load while the workers start. It takes seconds."""
        self._to_import.append("torch.export._trace")

    def delay(self) -> str | None:
        """Why MLflow may hold the sweep up, for the progress line."""
        if self.trouble:
            how = "is not answering" if self._is_away else f"takes no runs ({self.trouble})"
            return f"MLflow {how}; results are kept for it"
        backlog = mirror.backlog() if (mirror := self._mirror) else 0
        return f"{backlog} runs still to store in MLflow" if backlog >= NOTABLE_BACKLOG else None

    def seconds_to_store(self, more_runs: float) -> float:
        """How long MLflow will take over the runs that it lacks, and so many more, at its pace so far."""
        return mirror.seconds_to_store(more_runs) if (mirror := self._mirror) else 0.0

    def scores(self) -> dict[str, float]:
        """The criterion of each finished run that selection looks at, by key."""
        return self._insist(lambda mirror: mirror.scores())

    def flush(self) -> dict[str, str]:
        """Wait until MLflow has everything; returns the models' URIs by run key."""
        return self._insist(lambda mirror: mirror.models())

    def close(self) -> None:
        """Leave no run RUNNING, and send what fits into a few seconds, even if the server hangs."""
        self._closing.set()
        deadline = time.monotonic() + CLOSING_SECONDS
        self._in_thread(lambda mirror: mirror.wind_up(lambda: time.monotonic() < deadline), CLOSING_SECONDS)

    def _goes_on(self) -> bool:
        return not self._closing.is_set()

    def _follow(self) -> None:
        self._closing.wait(HEAD_START_SECONDS)
        self._attempt(lambda mirror: None)
        with suppress(Exception):  # the driver's own import will report it
            import_module("ray.tune")
        self._opened.set()
        while not self._closing.wait(SYNC_SECONDS):
            if self._to_import:
                with suppress(ImportError):  # the module is private to torch
                    import_module(self._to_import.pop())
            self._attempt(lambda mirror: mirror.catch_up(everything=False, goes_on=self._goes_on))

    def _insist(self, question: Callable[["Mirror"], Answer]) -> Answer:
        def caught_up(mirror: "Mirror") -> Answer:
            mirror.catch_up(everything=True, goes_on=self._goes_on)
            return question(mirror)

        started = last_away = time.monotonic()
        while (answer := self._in_thread(caught_up)) is None:
            now = time.monotonic()
            if self._is_away and not self._store.is_local:
                last_away = now
            if now - last_away > SHORT_PATIENCE_SECONDS or now - started > SERVER_PATIENCE_SECONDS:
                raise SweepStopped(f"cannot write to MLflow at {self._store.shown}: {self.trouble}")
            time.sleep(SYNC_SECONDS)
        return answer

    def _in_thread(
        self, question: Callable[["Mirror"], Answer], seconds: float | None = None
    ) -> Answer | None:
        """Make an attempt that Ctrl-C cannot cut short in mid-request, and that holds up no exit."""
        answers = []
        thread = threading.Thread(
            target=lambda: answers.append(self._attempt(question)), name="tracker", daemon=True
        )
        thread.start()
        thread.join(seconds)
        return answers[0] if answers else None

    def _attempt(self, question: Callable[["Mirror"], Answer]) -> Answer | None:
        with self._lock:
            try:
                # Imported here, so that nothing waits for MLflow to load.
                from bisweep.orchestrator.tracking.mirror import Mirror

                self._mirror = self._mirror or Mirror(self._store, self._ledger, self.warnings)
                answer, self.trouble = question(self._mirror), None
                return answer
            except Exception as error:
                self._is_away = is_outage(error)
                # A request that failed may still have taken effect, so look afresh next time.
                self._mirror, self.trouble = None, self._store.explain(error)
                return None
