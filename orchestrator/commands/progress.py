"""Tells how far a sweep has come, the time that is left, and the best so far."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from bisweep.log import logger, progress
from bisweep.orchestrator.analysis.wording import counted, duration
from bisweep.orchestrator.model.run import FROZEN_PREFIX, Run
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.search.protocol import expected_runs
from bisweep.orchestrator.search.selection import leaders
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking.tracker import Tracker

UPDATE_SECONDS = 2.0
LEADERS_SHOWN = 5
#: What a run costs beside its steps, in a pack and alone. Only their size beside a run's own seconds matters.
OVERHEAD_SECONDS = (0.03, 0.2)
OUTPUT = "output.log"
OUTPUT_LINES_SHOWN = 40


def announcement(plan: Plan) -> str:
    spec = plan.spec
    counts = ", ".join(f"{name} {group.trials}" for name, group in spec.groups.items())
    searches = " to ".join(dict.fromkeys(str(look.searches) for look in (spec.looks[0], spec.looks[-1])))
    return (
        f"{spec.task}: {sum(group.trials for group in spec.groups.values())} configurations ({counts})"
        f"{f' in each of {searches} searches' if spec.is_repeated else ''}, "
        f"{spec.budget or 'one pass'} each, "
        f"{spec.sampler['class'] if spec.sampler else spec.search} search, "
        f"{'pruned' if spec.prune else 'not pruned'}; winners run on {counted(spec.seeds, 'seed')}"
    )


class Progress:
    def __init__(self, plan: Plan, ledger: Ledger, tracker: Tracker) -> None:
        self._plan, self._ledger, self._tracker = plan, ledger, tracker
        #: The time at which work was first seen, and how far each run had come by then.
        self._first_seen: tuple[float, dict[str, float]] | None = None
        self._at_start = {run.key: run.progress for run in ledger.runs()}

    @contextmanager
    def logged(self) -> Iterator[None]:
        """Log the status every few seconds."""
        stop = threading.Event()

        def log() -> None:
            while not stop.wait(UPDATE_SECONDS):
                share, line = self.status()
                progress.info(line, extra={"share": share})

        thread = threading.Thread(target=log, name="progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            progress.info("", extra={"share": None})

    def status(self) -> tuple[float, str]:
        """The share of the work that is done, and a line for people."""
        spec, runs = self._plan.spec, self._ledger.runs()
        seconds = self._seconds_per_run(runs)
        done = sum(seconds[_kind(run)] * run.progress for run in runs)
        remaining = self._remaining(runs)
        left = sum(seconds[kind] * count for kind, count in remaining.items())

        ended = [run for run in runs if run.status != "unfinished"]
        planned = sum(
            group.trials * max(group.searches, spec.looks[0].searches) for group in spec.groups.values()
        )
        trials = sum(run.role == "search" for run in ended)
        parts = [f"{trials}/{planned} trials"]
        if finals := sum(run.is_showcase for run in runs):
            parts.append(f"{sum(run.is_showcase for run in ended)}/{finals} final runs")
        if failed := sum(run.status == "failed" for run in ended):
            parts.append(f"{failed} failed")
        # Small trials may all end between two looks, and MLflow's backlog is then most of what is left.
        pace = self._pace(runs, seconds) or (1.0 if trials >= planned else None)
        if pace is None or self._tracker.trouble:
            parts.append("time left unknown")
        else:
            to_store = max(sum(remaining.values()), planned - trials)  # a pruned trial takes MLflow as long
            left = max(left, self._tracker.seconds_to_store(to_store) / pace)
            is_open = (
                not finals
                and spec.seeds
                and max(group.searches for group in spec.groups.values()) < spec.looks[-1].searches
            )
            parts.append(
                f"about {duration(pace * left)} left{', unless more searches are needed' if is_open else ''}"
            )
        if best := sorted(leaders(runs, spec.criterion).values(), key=spec.criterion.loss):
            scores = (f"{run.group} {spec.criterion.of(run):.4g}" for run in best)
            parts.append(f"best {spec.criterion.name}: {', '.join(islice(scores, LEADERS_SHOWN))}")
        if delay := self._tracker.delay():
            parts.append(delay)
        share = done / (done + left or 1)
        return share, " | ".join([f"{share:.0%}", *parts])

    def _seconds_per_run(self, runs: Sequence[Run]) -> dict[tuple[str, bool], float]:
        """What a whole run of each kind has taken. A kind that has not run counts as like the others."""
        spent: dict[tuple[str, bool], list[Run]] = defaultdict(list)
        for run in runs:
            if run.progress:
                spent[_kind(run)].append(run)
        measured = {
            kind: sum(run.seconds for run in own) / sum(run.progress for run in own)
            for kind, own in spent.items()
        }
        usual = statistics.fmean(measured.values()) if measured else 1.0
        seconds = {}
        for group, alone in {
            *map(_kind, runs),
            *((group, alone) for group in self._plan.spaces for alone in (False, True)),
        }:
            like_a_trial = measured.get((group, False), usual) * (
                self._plan.task.final_length() if alone else 1
            )
            seconds[group, alone] = measured.get((group, alone), like_a_trial) + OVERHEAD_SECONDS[alone]
        return seconds

    def _remaining(self, runs: Sequence[Run]) -> dict[tuple[str, bool], float]:
        """How many whole runs of each kind are still to come."""
        spec, queued, made = (
            self._plan.spec,
            defaultdict[tuple[str, bool], float](float),
            defaultdict[tuple[str, bool], float](float),
        )
        for run in runs:
            queued[_kind(run)] += (1 - run.progress) * (run.status == "unfinished")
            made[_kind(run)] += run.progress if run.status in ("unfinished", "pruned") else 1
        if any(run.is_showcase and run.status == "unfinished" and run.role == "final" for run in runs):
            return queued  # from here on, what is left is known
        for name, group in spec.groups.items():
            expected = expected_runs(self._plan, name, max(group.searches, spec.looks[0].searches))
            for alone, count in zip((False, True), expected, strict=True):
                queued[name, alone] = max(0.0, count - made[name, alone])
        return queued

    def _pace(self, runs: Sequence[Run], seconds: dict[tuple[str, bool], float]) -> float | None:
        """Seconds on the clock for each second of a run, since the workers began."""
        if self._first_seen is None:
            if any(run.progress > self._at_start.get(run.key, 0) for run in runs):
                self._first_seen = time.monotonic(), {run.key: run.progress for run in runs}
            return None
        since, then = self._first_seen
        done = sum(seconds[_kind(run)] * (run.progress - then.get(run.key, 0)) for run in runs)
        return (time.monotonic() - since) / done if done > 0 else None


def _kind(run: Run) -> tuple[str, bool]:
    """Its group, and whether it trains alone."""
    return run.group.removeprefix(FROZEN_PREFIX), run.sees_test


class WorkerOutput:
    """Writes what a user's code prints on workers to a file, and logs its first distinct lines."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / OUTPUT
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
                logger.info(line)
                if len(self._shown) == OUTPUT_LINES_SHOWN:
                    logger.info("Further output goes to %s alone.", self._path)
