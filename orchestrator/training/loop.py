"""Trains one pack up to a share of its budget. The one loop behind `run`, `sweep` and `trainable`."""

import pickle
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import cloudpickle
import torch

from bisweep.methods import Meter, Settings, UsageError
from bisweep.orchestrator.planning.budget import Budget
from bisweep.orchestrator.record.trial import CurvePoint, Run, Update, finite
from bisweep.orchestrator.training.checkpoints import Checkpoints
from bisweep.tasks import Learner, Pack, Scores, Task

HEARTBEAT_SECONDS = 2.0


@dataclass
class Clock:
    """What one row of a pack has spent."""

    steps: int = 0
    seconds: float = 0.0
    #: The rows touched by the dearest step so far. No step starts that might overrun a cost budget.
    dearest_step: int = 0


@dataclass
class Row:
    run: Run
    method: Settings
    curve: list[CurvePoint] = field(default_factory=list)
    points_sent: int = 0


@dataclass(frozen=True)
class Conditions:
    """What all packs of a sweep share, on one worker."""

    task: Task
    budget: Budget
    device: torch.device
    checkpoints: Checkpoints | None = None
    checkpoint_seconds: float = 60.0


class Training:
    def __init__(
        self, conditions: Conditions, rows: Sequence[Row], saved: Sequence[dict[str, Any]] = ()
    ) -> None:
        """`saved` holds a checkpoint for each row, all from one step, or nothing."""
        self.conditions = conditions
        self.task = conditions.task
        self.rows = list(rows)
        self.final = rows[0].run.role != "search"
        self.learner = self._new_learner()
        self.budget = Budget(self.learner.length) if self.learner.length else conditions.budget
        self.clock = Clock()
        if saved:
            self._restore([each["learner"] for each in saved], Meter(**saved[0]["meter"]))
            self.clock = Clock(**saved[0]["clock"])
            for row, each in zip(self.rows, saved, strict=True):
                row.curve = each["curve"]
        self._saved_at = time.monotonic()

    def train(self, until: float = 1.0) -> Iterator[list[Update]]:
        """Yields news at each point of the curves, and every few seconds between them."""
        limit = self.budget.share(until)
        if self.clock.steps == 0 and self.learner.length is None:
            yield self._score()
        for mark in self._marks(limit):
            while self.rows and self._may_step(mark):
                self._advance(mark)
                news = [] if self._may_step(mark) else self._score()
                if time.monotonic() - self._saved_at >= self.conditions.checkpoint_seconds:
                    self._save()
                yield news + [self._update(row) for row in self.rows]
        if until < 1:
            self._save()
            yield [replace(self._update(row), at_rung=True) for row in self.rows]
        elif self.rows:
            yield self._finish()

    def _marks(self, limit: float) -> list[float]:
        if self.learner.length:
            return list(range(1, self.learner.length + 1))
        marks = self.budget.marks(self.task.early_points if self.final else 0)
        return [*(mark for mark in marks if mark < limit), limit]

    def _spent(self, extra_rows: int = 0) -> float:
        return (self.learner.meter.total + extra_rows) / self.learner.rows_per_pass

    def _may_step(self, mark: float) -> bool:
        if self.budget.unit == "steps":
            return self.clock.steps < mark
        return self.clock.steps == 0 or self._spent(self.clock.dearest_step) <= mark

    def _advance(self, mark: float) -> None:
        """Step until the mark, or until a heartbeat is due."""
        started = time.perf_counter()
        patience = min(HEARTBEAT_SECONDS, self.conditions.checkpoint_seconds)
        while True:
            before = self.learner.meter.total
            self.learner.advance()
            self.clock.steps += 1
            self.clock.dearest_step = max(self.clock.dearest_step, self.learner.meter.total - before)
            if self.budget.unit == "passes" and not self.clock.dearest_step:
                raise UsageError("the method calls no oracle, so it cannot be budgeted by cost")
            if not self._may_step(mark) or time.perf_counter() - started > patience:
                break
        if self.conditions.device.type == "cuda":
            torch.cuda.synchronize()
        self.clock.seconds += (time.perf_counter() - started) / len(self.rows)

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
        for index, figures in enumerate(_by_row(self.learner.diagnostics() | scores, len(self.rows))):
            self.rows[index].curve.append((self.clock.steps, figures | spent))
            diverged[index] |= figures.get(self.task.criterion, 0.0) is None

        reason = f"no longer finite at step {self.clock.steps}"
        lost = [row for row, bad in zip(self.rows, diverged, strict=True) if bad]
        news = [self._update(row, status="diverged", stop_reason=reason) for row in lost]
        if lost:
            self._keep([index for index, bad in enumerate(diverged) if not bad])
        return news

    def _keep(self, indices: list[int]) -> None:
        saved, meter = [self.learner.save(index) for index in indices], self.learner.meter
        self.rows = [self.rows[index] for index in indices]
        if self.rows:
            self.learner = self._new_learner()
            self._restore(saved, meter)

    def _finish(self) -> list[Update]:
        reason = "ran to its end" if self.learner.length else f"spent its budget of {self.budget}"
        news = [self._update(row, status="finished", stop_reason=reason, progress=1.0) for row in self.rows]
        for index, update in enumerate(news if self.final else ()):
            update.changes |= {"test": self._test(index), "details": self.task.details(self.learner, index)}
            is_winner = self.rows[index].run.role == "final"
            if is_winner and (predictor := self.task.predictor(self.learner, index)):
                update.model = cloudpickle.dumps(predictor, pickle.HIGHEST_PROTOCOL)
        return news

    def _test(self, index: int) -> dict[str, float | None]:
        if not self.task.is_stream:
            return _by_row(self.task.test(self.learner), len(self.rows))[index]
        last = self.rows[index].curve[-1][1]
        return {name.removeprefix("test_"): value for name, value in last.items() if name.startswith("test_")}

    def _update(self, row: Row, **changes: Any) -> Update:
        spent = self.clock.steps if self.budget.unit == "steps" else self._spent()
        now = {
            "steps": self.clock.steps,
            "seconds": self.clock.seconds,
            "progress": min(spent / self.budget.amount, 1.0),
            "metrics": row.curve[-1][1] if row.curve else {},
            "oracle_calls": asdict(self.learner.meter),
        }
        points, row.points_sent = row.curve[row.points_sent :], len(row.curve)
        return Update(row.run.key, now | changes, points)

    def _save(self) -> None:
        if self.conditions.checkpoints:
            shared = {"clock": asdict(self.clock), "meter": asdict(self.learner.meter)}
            for index, row in enumerate(self.rows):
                contents = {"learner": self.learner.save(index), "curve": row.curve, **shared}
                self.conditions.checkpoints.write(row.run.key, self.clock.steps, contents)
        self._saved_at = time.monotonic()

    def _new_learner(self) -> Learner:
        run, methods = self.rows[0].run, [row.method for row in self.rows]
        return self.task.learner(Pack(methods, run.seed, self.conditions.device, self.final, run.frozen_v))

    def _restore(self, saved: list[dict[str, Any]], meter: Meter) -> None:
        self.learner.load(saved)
        vars(self.learner.meter).update(asdict(meter))  # in place: the problem holds this meter


def _by_row(scores: Scores, rows: int) -> list[dict[str, float | None]]:
    columns = {name: score.detach().reshape(-1).tolist() for name, score in scores.items()}
    return [{name: finite(column[row]) for name, column in columns.items()} for row in range(rows)]
