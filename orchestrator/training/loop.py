"""Trains one pack up to a share of its budget. The one loop behind `run`, `sweep` and `trainable`."""

import pickle
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import cloudpickle
import torch

from bisweep.errors import UsageError
from bisweep.log import logger
from bisweep.methods import Method, Settings
from bisweep.methods.core.meter import Meter
from bisweep.orchestrator.model.budget import Budget, Spending
from bisweep.orchestrator.model.criterion import retrained_name
from bisweep.orchestrator.model.run import CurvePoint, Run, Update
from bisweep.orchestrator.store.learned import MODEL, VARIABLES, serialised
from bisweep.orchestrator.training.scores import Figures, as_retrained, by_config, validation_scores
from bisweep.orchestrator.training.setup import Setup
from bisweep.orchestrator.training.stopwatch import Stopwatch
from bisweep.tasks import Learner, Pack, Retraining
from bisweep.tasks.modules.memory import peak_bytes
from bisweep.watchdog import STEP, Watchdog

HEARTBEAT_SECONDS = 2.0


@dataclass
class Clock:
    """What one configuration of a pack has spent."""

    steps: int = 0
    seconds: float = 0.0
    #: The rows touched by the dearest step so far. No step starts that might overrun the budget.
    dearest_step: int = 0
    #: The most bytes that a GPU has held during a step.
    gpu_memory: int = 0


@dataclass
class _Member:
    """One configuration of a pack."""

    run: Run
    method: Settings
    curve: list[CurvePoint] = field(default_factory=list)
    points_sent: int = 0
    #: The scores of θ retrained on its v, at a rung or at the end.
    retrained: Figures = field(default_factory=dict)


class Training:
    def __init__(
        self,
        setup: Setup,
        runs: Sequence[Run],
        saved: Sequence[dict[str, Any]] = (),
        recipe: Retraining | None = None,
        watchdog: Watchdog | None = None,
    ) -> None:
        """`saved` holds a checkpoint for each run, all from one step, or nothing."""
        self.setup = setup
        self.task = setup.task
        self.members = [_Member(run, setup.kinds[run.method].create(run.settings)) for run in runs]
        self.sees_test, self.is_showcase = runs[0].sees_test, runs[0].is_showcase
        self.recipe = (
            recipe if runs[0].role != "control" and isinstance(self.members[0].method, Method) else None
        )
        self.learner = self._new_learner()
        self.budget = Budget(self.learner.length) if self.learner.length else setup.budget
        self.clock = Clock()
        if saved:
            self._restore([checkpoint["learner"] for checkpoint in saved], Meter(**saved[0]["meter"]))
            self.clock = Clock(**saved[0]["clock"])
            for member, checkpoint in zip(self.members, saved, strict=True):
                member.curve = checkpoint["curve"]
        self._saved_at, self._rows_before_step = time.monotonic(), 0
        self._before_last_step: dict[str, Any] | None = None
        self.watchdog = watchdog or Watchdog()
        self.watchdog.step_cost, self.watchdog.dearest_step = self._step_cost, self.budget.dearest_step

    def train(self, until: float = 1.0) -> Iterator[list[Update]]:
        """Train to this share of the budget. Yields news at each point of the curves, and between them."""
        limit = self.budget.share(until)
        if self.clock.steps == 0 and self.learner.length is None:
            yield self._score()
        self._warm_up()
        for mark in self._marks(limit):
            while self.members and self._may_step(mark):
                self._advance(mark)
                news = [] if self._may_step(mark) else self._score()
                if time.monotonic() - self._saved_at >= self.setup.checkpoint_seconds:
                    self._save()
                yield news + [self._update(member) for member in self.members]
        if self.members:
            if until < 1:
                self._save()
            yield self._conclude(at_rung=until < 1)

    def is_spent(self) -> bool:
        return not self._may_step(self.budget.amount)

    def snapshot(self, index: int) -> dict[str, Any]:
        """All that one configuration needs to go on."""
        spent = {"clock": asdict(self.clock), "meter": asdict(self.learner.meter)}
        return {"learner": self.learner.save(index), "curve": self.members[index].curve, **spent}

    def _marks(self, limit: float) -> list[float]:
        if self.learner.length:
            return list(range(1, self.learner.length + 1))
        if self.is_showcase:
            marks = self.budget.marks(self.task.curve_points, self.task.early_points)
        else:
            marks = self.budget.marks(self.setup.trial_points or self.task.curve_points)
        return [*(mark for mark in marks if mark < limit), limit]

    def _spent(self, steps_ahead: int = 0) -> Spending:
        """What has been spent, or would be after so many more steps."""
        clock, learner = self.clock, self.learner
        return Spending(
            clock.steps + steps_ahead,
            (learner.meter.total + steps_ahead * clock.dearest_step) / learner.rows_per_pass,
            clock.seconds * (1 + steps_ahead / (clock.steps or 1)),
        )

    def _step_cost(self) -> float:
        return (self.learner.meter.total - self._rows_before_step) / self.learner.rows_per_pass

    def _progress(self) -> float:
        return min(self.budget.measure(self._spent()) / self.budget.amount, 1.0)

    def _may_step(self, mark: float) -> bool:
        return self.clock.steps == 0 or self.budget.measure(self._spent(steps_ahead=1)) <= mark

    def _warm_up(self) -> None:
        """Take a step that is thrown away, so that no timed run pays for what a process does only once."""
        if not self.members or self.learner.length or not (self.sees_test or self.budget.is_timed):
            return
        first = self.members[0]
        if (kind := (first.run.method, *first.method.shared_values().items())) not in self.setup.warm:
            learner, self.learner = self.learner, self._new_learner()
            self.watchdog.begin(STEP)
            self.learner.advance()
            self.learner = learner
            self.setup.warm.add(kind)

    def _advance(self, mark: float) -> None:
        """Step until the mark, or until a heartbeat is due."""
        clock, meter, seconds_before = self.clock, self.learner.meter, self.clock.seconds
        patience = min(HEARTBEAT_SECONDS, self.setup.checkpoint_seconds)
        if self.is_showcase and clock.steps + 1 == self.learner.length:
            self._before_last_step = self.learner.save(0)
        if on_gpu := self.setup.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        stopwatch = Stopwatch(self.setup.device)
        while True:
            self._rows_before_step = meter.total
            self.watchdog.begin(STEP)
            self.learner.progress = self._progress()
            self.learner.advance()
            elapsed = stopwatch.elapsed()
            clock.steps, clock.seconds = clock.steps + 1, seconds_before + elapsed / len(self.members)
            clock.dearest_step = max(clock.dearest_step, meter.total - self._rows_before_step)
            if elapsed > patience or not self._may_step(mark):
                break
        clock.seconds = seconds_before + stopwatch.seconds() / len(self.members)
        if on_gpu:
            clock.gpu_memory = max(clock.gpu_memory, torch.cuda.max_memory_allocated())
        self._check_cost()

    def _check_cost(self) -> None:
        if not self.budget.passes:
            return
        if not self.clock.dearest_step:
            raise UsageError("the method calls no oracle, so it cannot be budgeted by cost")
        if (cost := self.clock.dearest_step / self.learner.rows_per_pass) > self.budget.dearest_step:
            raise UsageError(f"one step costs {cost:.3g} passes, and the whole budget is {self.budget}")

    def _score(self) -> list[Update]:
        """Add a point to each curve, and return the last news of the members that diverged."""
        self.watchdog.begin("scoring")
        if self.sees_test and self.task.is_stream:
            scores = {f"test_{name}": score for name, score in self.task.test(self.learner).items()}
        else:
            scores = validation_scores(self.task, self.learner)
        spent = {"oracle_cost": self._spent().passes}
        if self.sees_test or self.budget.is_timed:
            spent["seconds"] = self.clock.seconds
        diverged = self.learner.diverged().tolist()
        for index, figures in enumerate(by_config(self.learner.diagnostics() | scores, len(self.members))):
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

    def _conclude(self, at_rung: bool) -> list[Update]:
        """Retrain θ if the runs are scored that way, and give each member's news at a rung or at its end."""
        retrained = self._retrain() if self.recipe else None
        reason = "ran to its end" if self.learner.length else f"spent its budget of {self.budget}"
        news = []
        for index, member in enumerate(self.members):
            if member.retrained.get(retrained_name(self.task.criterion), 0.0) is None:
                news.append(
                    self._update(member, status="diverged", stop_reason="θ diverges when retrained on its v")
                )
            elif at_rung:
                news.append(replace(self._update(member), at_rung=True))
            else:
                outcome = self._outcome_on_test(index, retrained) if self.sees_test else {}
                news.append(
                    self._update(member, status="finished", stop_reason=reason, progress=1.0, **outcome)
                )
        return news

    def _retrain(self) -> Learner:
        assert self.recipe
        self.watchdog.begin("retraining")
        retrained = self.task.retrained(self.learner, self.recipe)
        scores = as_retrained(self.task, validation_scores(self.task, retrained))
        for member, figures in zip(self.members, by_config(scores, len(self.members)), strict=True):
            member.retrained = figures
        return retrained

    def _outcome_on_test(self, index: int, retrained: Learner | None) -> dict[str, Any]:
        self.watchdog.begin("scoring on test")
        member = self.members[index]
        if self.task.is_stream:
            last = member.curve[-1][1]
            test = {
                name.removeprefix("test_"): value for name, value in last.items() if name.startswith("test_")
            }
        else:
            scores = self.task.test(self.learner)
            scores = scores | (as_retrained(self.task, self.task.test(retrained)) if retrained else {})
            test = by_config(scores, len(self.members))[index]
        if not self.is_showcase:
            return {"test": test}
        outcome: dict[str, Any] = {"test": test, "details": self.task.details(self.learner, index)}
        if member.run.role == "final" and self.setup.checkpoints:
            outputs = self._outputs(index, retrained)
            for kind, contents in outputs.items():
                self.setup.checkpoints.write_output(member.run.key, kind, contents)
            outcome |= {"outputs": list(outputs), "peak_memory": self._peak_memory()}
        return outcome

    def _peak_memory(self) -> int | None:
        """The most bytes that tensors held at once in a step.

        A GPU keeps count itself. Counting on cores is slow, so a copy repeats the first step and the last.
        """
        if self.setup.device.type == "cuda":
            return self.clock.gpu_memory
        last = self._before_last_step if self.learner.length else self.learner.save(0)

        def repeat() -> None:
            learner = self._new_learner(plain=True)  # compiled code's tensors cannot be counted
            learner.advance()
            if last:
                learner.load([last])
                learner.advance()

        self.watchdog.begin("measuring memory")
        try:
            return peak_bytes(repeat)
        except Exception as error:  # the test scores must not be lost with it
            logger.warning("a winner's memory could not be measured: %s: %s", type(error).__name__, error)
            return None

    def _outputs(self, index: int, retrained: Learner | None) -> dict[str, bytes]:
        learned = self.learner.learned(index)
        if retrained:
            learned["retrained_theta"] = retrained.learned(index)["theta"]
        outputs = {VARIABLES: serialised(learned)}
        try:
            if predictor := self.task.predictor(self.learner, index):
                outputs[MODEL] = cloudpickle.dumps(predictor, pickle.HIGHEST_PROTOCOL)
        except Exception as error:  # the test scores must not be lost with it
            logger.warning("a winner's model could not be saved: %s: %s", type(error).__name__, error)
        return outputs

    def _update(self, member: _Member, **changes: Any) -> Update:
        now = {
            "steps": self.clock.steps,
            "seconds": self.clock.seconds,
            "progress": self._progress(),
            "metrics": (member.curve[-1][1] if member.curve else {}) | member.retrained,
            "oracle_calls": asdict(self.learner.meter),
        }
        points, member.points_sent = member.curve[member.points_sent :], len(member.curve)
        return Update(member.run.key, now | changes, points)

    def _save(self) -> None:
        self.watchdog.begin("checkpoint")
        if self.setup.checkpoints:
            for index, member in enumerate(self.members):
                self.setup.checkpoints.write(member.run.key, self.clock.steps, self.snapshot(index))
        self._saved_at = time.monotonic()

    def _new_learner(self, plain: bool = False) -> Learner:
        run, methods = self.members[0].run, [member.method for member in self.members]
        pack = Pack(methods, run.seed, self.setup.device, self.sees_test, run.frozen_v)
        return self.task.learner(pack if plain else replace(pack, replaying=self.setup.replaying))

    def _restore(self, saved: list[dict[str, Any]], meter: Meter) -> None:
        self.learner.load(saved)
        vars(self.learner.meter).update(asdict(meter))  # in place: the problem holds this meter
