"""One line on standard error: how far the sweep has come, the time left, and the best so far."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from bisweep.orchestrator.cli.console import duration
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.trial import FROZEN_PREFIX, Run
from bisweep.orchestrator.search.pruning import expected_share
from bisweep.orchestrator.search.selection import confirming_runs, leaders

#: Between lines when standard error is a file.
LOG_SECONDS = 20.0
LEADERS_SHOWN = 5
OUTPUT = "output.log"
OUTPUT_LINES_SHOWN = 40


class Progress:
    def __init__(self, plan: Plan, ledger: Ledger, delay: Callable[[], str | None]) -> None:
        self._plan = plan
        self._ledger = ledger
        self._delay = delay
        self._typical = {
            name: statistics.fmean(
                self._weight(space.settings(point)) for point in islice(space.grid(), 1000)
            )
            for name, space in plan.spaces.items()
        }
        self._done_before = self._work()[0]
        self._first_seen: tuple[float, float] | None = None

    def status(self) -> tuple[float, str]:
        done, total = self._work()
        runs, task = self._ledger.runs(), self._plan.task
        ended = [run for run in runs if run.status != "unfinished"]
        parts = [
            f"{done / total:.0%}",
            f"{sum(run.role == 'search' for run in ended)}/{self._plan.configurations()} trials",
        ]
        if finals := sum(run.sees_test for run in runs):
            parts.append(f"{sum(run.sees_test for run in ended)}/{finals} final runs")
        if failed := sum(run.status == "failed" for run in ended):
            parts.append(f"{failed} failed")
        parts.append(self._time_left(done, total))
        if best := leaders(runs, task.criterion, task.maximise):
            order = sorted(
                best.values(), key=lambda run: run.metrics[task.criterion] or 0.0, reverse=task.maximise
            )
            scores = (f"{run.group} {run.metrics[task.criterion]:.4g}" for run in order)
            parts.append(f"best {task.criterion}: {', '.join(islice(scores, LEADERS_SHOWN))}")
        if delay := self._delay():
            parts.append(delay)
        return done / total, " | ".join(parts)

    def _time_left(self, done: float, total: float) -> str:
        if self._first_seen is None and done > self._done_before:
            self._first_seen = (time.monotonic(), done)
        if self._first_seen is None or done <= self._first_seen[1]:
            return "time left unknown"
        since, done_then = self._first_seen
        seconds = (total - done) * (time.monotonic() - since) / (done - done_then)
        return f"about {duration(seconds)} left"

    def _work(self) -> tuple[float, float]:
        """Done and total, in rough oracle calls: enough to weigh 20 inner steps against one."""
        plan, runs = self._plan, self._ledger.runs()
        done = 0.0
        for run in runs:
            if run.group.removeprefix(FROZEN_PREFIX) in plan.spaces:
                done += self._length(run) * run.progress
        repeated = plan.runs_per_winner() * plan.task.final_length()
        total = 0.0
        for name, weight in self._typical.items():
            trials = plan.outline.groups[name].trials
            total += weight * (trials * (expected_share(trials) if plan.outline.prune else 1) + repeated)
            total += weight * confirming_runs(plan.outline, name)
        if finals := [run for run in runs if run.sees_test]:  # from here on, what is left is known
            total = done + sum(
                self._length(run) * (1 - run.progress) for run in finals if run.status == "unfinished"
            )
        return done, max(total, done, 1e-9)

    def _length(self, run: Run) -> float:
        return self._weight(run.settings) * (self._plan.task.final_length() if run.sees_test else 1)

    def _weight(self, settings: Mapping[str, Any]) -> float:
        if self._plan.budget.unit == "passes":
            return 1.0
        return 1.0 + settings.get("inner_steps", 0) + settings.get("solver_steps", 0)


class WorkerOutput:
    """What a user's code prints on workers goes to a file, and its first distinct lines to the terminal."""

    def __init__(self, folder: Path, console: Console) -> None:
        self._path = folder / OUTPUT
        self._console = console
        self._shown: set[str] = set()

    def show(self, text: str) -> None:
        if not text:
            return
        with self._path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)
        for line in text.splitlines():
            # A warning is shown however much came before it.
            limit = OUTPUT_LINES_SHOWN * (2 if "warning" in line.lower() else 1)
            if line not in self._shown and len(self._shown) < limit:
                self._shown.add(line)
                self._console.print(line)
                if len(self._shown) == OUTPUT_LINES_SHOWN:
                    self._console.print(f"Further output goes to {self._path} alone.")


@contextmanager
def displayed(progress: Progress, console: Console) -> Iterator[None]:
    if console.is_terminal:

        def render() -> Group:
            share, line = progress.status()
            return Group(ProgressBar(total=1, completed=share), Text(), Text(line))

        with Live(get_renderable=render, console=console, refresh_per_second=1, transient=True):
            yield
        return

    stop = threading.Event()

    def log() -> None:
        next_line = time.monotonic() + LOG_SECONDS / 2
        while not stop.wait(2):
            _, line = progress.status()
            if time.monotonic() >= next_line:
                console.print(line)
                next_line = time.monotonic() + LOG_SECONDS

    thread = threading.Thread(target=log, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
