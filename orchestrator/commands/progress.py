"""Tells how far a sweep has come, the time that is left, and the best so far."""

import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from bisweep.log import logger, progress
from bisweep.orchestrator.analysis.wording import counted, duration
from bisweep.orchestrator.model.run import BLACK_BOX, FROZEN_PREFIX, Run
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.search.protocol import control_runs, expected_runs
from bisweep.orchestrator.search.selection import leaders
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking.tracker import Tracker

UPDATE_SECONDS = 2.0
LEADERS_SHOWN = 5
#: What a run costs beside its steps, in a pack and alone. Only their size beside a run's own seconds matters.
OVERHEAD_SECONDS = (0.03, 0.2)
#: Until one has been timed, a run alone counts as its pack's size to this power in trials, and `black_box`
#: and any other control as so many runs alone. Each is the middle of what the leaderboard's tasks take.
ALONE_POWER, BLACK_BOX_RUNS, CONTROL_RUNS = 0.8, 2, 0.5
OUTPUT = "output.log"
OUTPUT_LINES_SHOWN = 40

#: A run's group, and its role.
Kind = tuple[str, str]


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
        self._controls = Counter(map(_kind, control_runs(plan, plan.spec.looks[0].searches, passes=1.0)))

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
        remaining = self._remaining(runs)
        seconds = self._seconds_per_run(runs, {*remaining, *map(_kind, runs)})
        done = sum(seconds[_kind(run)] * run.progress for run in runs)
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

    def _seconds_per_run(self, runs: Sequence[Run], kinds: set[Kind]) -> dict[Kind, float]:
        """What a whole run of each kind has taken, or else what the trials suggest."""
        timed: dict[Kind, list[Run]] = defaultdict(list)
        for run in runs:
            if run.progress and run.seconds:
                timed[_kind(run)].append(run)
        measured = {
            kind: sum(run.seconds for run in own) / sum(run.progress for run in own)
            for kind, own in timed.items()
        }
        trial = {group: taken for (group, role), taken in measured.items() if role == "search"}
        usual = statistics.fmean(trial.values() or [1.0])
        # The members of a pack have equal seconds.
        packs = Counter(run.seconds for run in runs if run.role == "search" and run.status == "finished")
        alone = statistics.fmean(packs.values() or [1]) ** ALONE_POWER
        on_test = alone * self._plan.task.final_length()

        def seconds(group: str, role: str) -> float:
            control = on_test * (BLACK_BOX_RUNS if group == BLACK_BOX else CONTROL_RUNS)
            trials = {"search": 1, "final": on_test, "control": control}.get(role, alone)
            taken = measured.get((group, role), trials * trial.get(group, usual))
            return taken + OVERHEAD_SECONDS[role != "search"]

        return {kind: seconds(*kind) for kind in kinds}

    def _remaining(self, runs: Sequence[Run]) -> dict[Kind, float]:
        """How many whole runs of each kind are still to come."""
        spec, queued, made = self._plan.spec, defaultdict[Kind, float](float), defaultdict[Kind, float](float)
        for run in runs:
            queued[_kind(run)] += (1 - run.progress) * (run.status == "unfinished")
            made[_kind(run)] += run.progress if run.status in ("unfinished", "pruned") else 1
        if any(run.is_showcase and run.status == "unfinished" and run.role == "final" for run in runs):
            return queued  # from here on, what is left is known
        expected: dict[Kind, float] = dict(self._controls)
        for name, group in spec.groups.items():
            counts = expected_runs(self._plan, name, max(group.searches, spec.looks[0].searches))
            expected |= {(name, role): count for role, count in counts._asdict().items()}
        return queued | {kind: max(queued[kind], count - made[kind]) for kind, count in expected.items()}

    def _pace(self, runs: Sequence[Run], seconds: dict[Kind, float]) -> float | None:
        """Seconds on the clock for each second of a run, since the workers began."""
        if self._first_seen is None:
            if any(run.progress > self._at_start.get(run.key, 0) for run in runs):
                self._first_seen = time.monotonic(), {run.key: run.progress for run in runs}
            return None
        since, then = self._first_seen
        done = sum(seconds[_kind(run)] * (run.progress - then.get(run.key, 0)) for run in runs)
        return (time.monotonic() - since) / done if done > 0 else None


def _kind(run: Run) -> Kind:
    return run.group.removeprefix(FROZEN_PREFIX), "final" if run.frozen_v else run.role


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
