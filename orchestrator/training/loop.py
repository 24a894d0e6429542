"""Trains one pack up to a share of its budget. The one loop behind `run`, `sweep` and `trainable`."""

import pickle
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import cloudpickle
import torch

from bisweep.methods import Meter, Settings, UsageError
from bisweep.orchestrator.planning.budget import Budget
from bisweep.orchestrator.record.learned import MODEL, VARIABLES, serialised
from bisweep.orchestrator.record.trial import CurvePoint, Run, Update, finite
from bisweep.orchestrator.training.checkpoints import Checkpoints
from bisweep.tasks import Learner, Pack, Scores, Task

HEARTBEAT_SECONDS = 2.0
CPU = torch.device("cpu")


@dataclass
class Clock:
    """What one configuration of a pack has spent."""

    steps: int = 0
    seconds: float = 0.0
    #: The rows touched by the dearest step so far. No step starts that might overrun a cost budget.
    dearest_step: int = 0


@dataclass
class _Member:
    """One configuration of a pack."""

    run: Run
    method: Settings
    curve: list[CurvePoint] = field(default_factory=list)
    points_sent: int = 0


@dataclass(frozen=True)
class Setup:
    """What all jobs of a sweep share. It reaches each worker once, which fills in its own device."""

    task: Task
    #: The class behind each name that a run's `method` may hold.
    kinds: Mapping[str, type[Settings]]
    budget: Budget
    device: torch.device = CPU
    checkpoints: Checkpoints | None = None
    checkpoint_seconds: float = 60.0
    #: How often a run that does not see test is scored, if not as the task has it.
    trial_points: int | None = None
    data_checksum: str = ""
    #: Brings the driver's data files to a worker's node.
    receive_data: Callable[[], None] | None = None
    #: Variables that a worker must set or remove, and folders that it must add to its import path.
    environment: Mapping[str, str | None] = field(default_factory=dict)
    import_folders: Sequence[str] = ()


class Training:
    def __init__(self, setup: Setup, runs: Sequence[Run], saved: Sequence[dict[str, Any]] = ()) -> None:
        """`saved` holds a checkpoint for each run, all from one step, or nothing."""
        self.setup = setup
        self.task = setup.task
        self.members = [_Member(run, setup.kinds[run.method].create(run.settings)) for run in runs]
        self.final = runs[0].sees_test
        self.learner = self._new_learner()
        self.budget = Budget(self.learner.length) if self.learner.length else setup.budget
        self.clock = Clock()
        if saved:
            self._restore([each["learner"] for each in saved], Meter(**saved[0]["meter"]))
            self.clock = Clock(**saved[0]["clock"])
            for member, each in zip(self.members, saved, strict=True):
                member.curve = each["curve"]
        self._saved_at = time.monotonic()

    def train(self, until: float = 1.0) -> Iterator[list[Update]]:
        """Yields news at each point of the curves, and every few seconds between them."""
        limit = self.budget.share(until)
        if self.clock.steps == 0 and self.learner.length is None:
            yield self._score()
        for mark in self._marks(limit):
            while self.members and self._may_step(mark):
                self._advance(mark)
                news = [] if self._may_step(mark) else self._score()
                if time.monotonic() - self._saved_at >= self.setup.checkpoint_seconds:
                    self._save()
                yield news + [self._update(member) for member in self.members]
        if until < 1:
            self._save()
            yield [replace(self._update(member), at_rung=True) for member in self.members]
        elif self.members:
            yield self._finish()

    def is_spent(self) -> bool:
        return not self._may_step(self.budget.amount)

    def snapshot(self, index: int) -> dict[str, Any]:
        """All that one configuration needs to go on."""
        spent = {"clock": asdict(self.clock), "meter": asdict(self.learner.meter)}
        return {"learner": self.learner.save(index), "curve": self.members[index].curve, **spent}

    def _marks(self, limit: float) -> list[float]:
        if self.learner.length:
            return list(range(1, self.learner.length + 1))
        usual = self.task.curve_points
        early, even = (self.task.early_points, usual) if self.final else (0, self.setup.trial_points or usual)
        marks = self.budget.marks(early, even)
        return [*(mark for mark in marks if mark < limit), limit]

    def _spent(self, extra_rows: int = 0) -> float:
        return (self.learner.meter.total + extra_rows) / self.learner.rows_per_pass

    def _progress(self) -> float:
        return min(
            (self.clock.steps if self.budget.unit == "steps" else self._spent()) / self.budget.amount, 1.0
        )

    def _may_step(self, mark: float) -> bool:
        if self.budget.unit == "steps":
            return self.clock.steps < mark
        return self.clock.steps == 0 or self._spent(self.clock.dearest_step) <= mark

    def _advance(self, mark: float) -> None:
        """Step until the mark, or until a heartbeat is due."""
        started = time.perf_counter()
        patience = min(HEARTBEAT_SECONDS, self.setup.checkpoint_seconds)
        while True:
            before = self.learner.meter.total
            self.learner.progress = self._progress()
            self.learner.advance()
            self.clock.steps += 1
            self.clock.dearest_step = max(self.clock.dearest_step, self.learner.meter.total - before)
            if self.budget.unit == "passes" and not self.clock.dearest_step:
                raise UsageError("the method calls no oracle, so it cannot be budgeted by cost")
            if not self._may_step(mark) or time.perf_counter() - started > patience:
                break
        if self.setup.device.type == "cuda":
            torch.cuda.synchronize()
        self.clock.seconds += (time.perf_counter() - started) / len(self.members)

    def _score(self) -> list[Update]:
        """Add a point to each curve, and return the last news of the rows that diverged."""
        if self.final and self.task.is_stream:
            scores = {f"test_{name}": score for name, score in self.task.test(self.learner).items()}
        else:
            scores = self.task.validate(self.learner)
            if self.task.criterion not in scores:
                raise UsageError(
                    f"{self.task.name}'s validate() gives no {self.task.criterion!r}, its criterion"
                )
        spent = {"oracle_cost": self._spent()} | ({"seconds": self.clock.seconds} if self.final else {})
        diverged = self.learner.diverged().tolist()
        for index, figures in enumerate(_by_row(self.learner.diagnostics() | scores, len(self.members))):
            self.members[index].curve.append((self.clock.steps, figures | spent))
            diverged[index] |= figures.get(self.task.criterion, 0.0) is None

        reason = f"no longer finite at step {self.clock.steps}"
        lost = [member for member, bad in zip(self.members, diverged, strict=True) if bad]
        news = [self._update(member, status="diverged", stop_reason=reason) for member in lost]
        if lost:
            self._keep([index for index, bad in enumerate(diverged) if not bad])
        return news

    def _keep(self, indices: list[int]) -> None:
        saved, meter = [self.learner.save(index) for index in indices], self.learner.meter
        self.members = [self.members[index] for index in indices]
        if self.members:
            self.learner = self._new_learner()
            self._restore(saved, meter)

    def _finish(self) -> list[Update]:
        reason = "ran to its end" if self.learner.length else f"spent its budget of {self.budget}"
        news = [
            self._update(member, status="finished", stop_reason=reason, progress=1.0)
            for member in self.members
        ]
        for index, update in enumerate(news if self.final else ()):
            update.changes |= {"test": self._test(index), "details": self.task.details(self.learner, index)}
            if self.members[index].run.role == "final" and self.setup.checkpoints:
                for kind, contents in self._outputs(index):
                    self.setup.checkpoints.write_output(update.key, kind, contents)
                    update.outputs.append(kind)
        return news

    def _outputs(self, index: int) -> Iterator[tuple[str, bytes]]:
        yield VARIABLES, serialised(self.learner.learned(index))
        try:
            predictor = self.task.predictor(self.learner, index)
            pickled = predictor and cloudpickle.dumps(predictor, pickle.HIGHEST_PROTOCOL)
        except Exception as error:  # the test scores must not be lost with it
            print(
                f"warning: a winner's model could not be saved: {type(error).__name__}: {error}",
                file=sys.stderr,
            )
        else:
            yield from [(MODEL, pickled)] if pickled else []

    def _test(self, index: int) -> dict[str, float | None]:
        if not self.task.is_stream:
            return _by_row(self.task.test(self.learner), len(self.members))[index]
        last = self.members[index].curve[-1][1]
        return {name.removeprefix("test_"): value for name, value in last.items() if name.startswith("test_")}

    def _update(self, member: _Member, **changes: Any) -> Update:
        now = {
            "steps": self.clock.steps,
            "seconds": self.clock.seconds,
            "progress": self._progress(),
            "metrics": member.curve[-1][1] if member.curve else {},
            "oracle_calls": asdict(self.learner.meter),
        }
        points, member.points_sent = member.curve[member.points_sent :], len(member.curve)
        return Update(member.run.key, now | changes, points)

    def _save(self) -> None:
        if self.setup.checkpoints:
            for index, member in enumerate(self.members):
                self.setup.checkpoints.write(member.run.key, self.clock.steps, self.snapshot(index))
        self._saved_at = time.monotonic()

    def _new_learner(self) -> Learner:
        run, methods = self.members[0].run, [member.method for member in self.members]
        return self.task.learner(Pack(methods, run.seed, self.setup.device, self.final, run.frozen_v))

    def _restore(self, saved: list[dict[str, Any]], meter: Meter) -> None:
        self.learner.load(saved)
        vars(self.learner.meter).update(asdict(meter))  # in place: the problem holds this meter


def _by_row(scores: Scores, rows: int) -> list[dict[str, float | None]]:
    columns = {name: score.detach().reshape(-1).tolist() for name, score in scores.items()}
    return [{name: finite(column[row]) for name, column in columns.items()} for row in range(rows)]
