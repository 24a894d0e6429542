"""The learner of every task that is one bilevel problem."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from bisweep.methods import Objective, Problem, Settings, State, UsageError
from bisweep.methods.core.support import refusal, refuse
from bisweep.tasks.base import Learner, Pack, Scores
from bisweep.tasks.call_trace import CallTrace, steady, trace_calls
from bisweep.tasks.lbfgs import Preconditioner, lbfgs
from bisweep.tasks.retraining import Baseline, Retraining, method_of
from bisweep.tasks.tracing.objective import ReplayedObjective, Source
from bisweep.tasks.tracing.replays import Replays

#: A final run records f and g on at most this many data rows.
RECORDED_ROWS = 1024


class StateLearner(Learner):
    """A learner that keeps all that changes in `state`."""

    state: State

    def diverged(self) -> Tensor:
        return self.state.diverged()

    def save(self, row: int) -> dict[str, Any]:
        return self.state.save(row)

    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self.state = State.load(rows, self.pack.device)


class BilevelLearner(StateLearner):
    """Runs the pack's method on `problem` from `v0` and `theta0`, which are on the `pack`'s device."""

    #: Whether θ was trained afresh on v, so that a score of v alone would only repeat the method's own.
    is_retrained = False

    def __init__(self, pack: Pack, problem: Problem, v0: Tensor, theta0: Tensor) -> None:
        super().__init__(pack)
        problem = problem.shaped(v0.shape, theta0.shape)
        v, theta = (start.detach().reshape(1, -1).repeat(len(pack.rows), 1) for start in (v0, theta0))
        rows = [method_of(settings) for settings in pack.rows]
        self.method = rows[0].stack(rows, like=theta)
        self._sources: dict[str, Source] = {}
        self._foretold: Iterator[CallTrace] | None = None
        trained = self._replayed(problem) if pack.replaying else problem
        self.problem = self.meter.watch(trained.with_v_frozen(v) if pack.frozen_v else trained)
        #: For scoring, which is not the method's work.
        self.unmetered = problem
        #: v₀ and θ₀, in their own shapes.
        self.starts = {"v": v0, "theta": theta0}
        self.rows_per_pass = problem.inner.rows
        self.state = self.method.start(self.problem, v, theta, pack.seed)

    def advance(self) -> None:
        if not self.state.step and not isinstance(self.method, Baseline):  # some callers make no preflight
            method = method_of(self.pack.rows[0])
            refuse(method, refusal(method, self.unmetered, self.state.v, self.state.theta))
        if self._sources:
            self._foretold = self._foretold or steady(self._foretell, self.state.step)
            for role, needs in next(self._foretold).needs.items():
                self._sources[role].expected = iter(needs)
        self.state = self.method.advance(self.problem, self.state.with_progress(self.progress))

    def why_not_replayed(self) -> set[str]:
        return set().union(*(source.replays.reasons() for source in self._sources.values()))

    def _replayed(self, problem: Problem) -> Problem:
        """The problem with replays of f and g."""
        assert self.pack.replaying
        for role, label in (("outer", "f"), ("inner", "g")):
            self._sources[role] = Source(getattr(problem, role), Replays(label, self.pack.replaying))
        rows = problem.outer.rows, problem.inner.rows
        self._foretell = partial(trace_calls, self.pack.rows[0], rows, self.pack.seed)
        return problem.with_objectives(*map(ReplayedObjective, self._sources.values()))

    def refused(self, methods: Mapping[str, Settings]) -> dict[str, str]:
        """The reason for each of these methods that would ignore a part of the problem."""
        v, theta = self.state.v, self.state.theta
        reasons = {name: refusal(method, self.unmetered, v, theta) for name, method in methods.items()}
        return {name: reason for name, reason in reasons.items() if reason}

    def final_scores(self) -> Scores:
        """The method's own figures about a finished run."""
        scores = self.method.final_scores(self.unmetered, self.state)
        return {name: score.reshape(-1) for name, score in scores.items()}

    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        super().load(rows)
        self._foretold = None

    def learned(self, row: int) -> dict[str, Any]:
        flat = {"v": self.state.v[row], "theta": self.state.theta[row]}
        return {name: flat[name].reshape(x.shape).to("cpu", copy=True) for name, x in self.starts.items()}

    def set_v(self, v: Tensor) -> None:
        """Replace the pack's v with the projection of `v`, which is flat and `[P, n]`."""
        self.state = self.state.update(v=self.unmetered.project(v.to(self.state.v).view_as(self.state.v)))

    def retrained(
        self, recipe: Retraining, precondition: Preconditioner | None = None, start: Tensor | None = None
    ) -> Self:
        """A new learner with this v, and with θ trained by `recipe` from θ₀.

        A convex task may speed up `lbfgs` with `precondition`, and with a flat `start` that suits each v.
        """
        learner, v = self._restarted(replace(self.pack, rows=[recipe] * len(self.pack.rows))), self.state.v
        # A v that is not finite trains as the start would, so that it cannot raise an error for its pack.
        finite = v.isfinite().all(dim=1, keepdim=True)
        learner.state = learner.state.update(v=torch.where(finite, v, learner.state.v))
        if start is not None:
            learner.state = learner.state.update(theta=start)
        learner._train(recipe, precondition)
        learner.state = learner.state.update(v=v, theta=torch.where(finite, learner.state.theta, torch.nan))
        learner.pack, learner.is_retrained = self.pack, True
        return learner

    def _restarted(self, pack: Pack) -> Self:
        """This learner at its start, for another pack. A subclass keeps its own attributes."""
        learner = copy(self)
        BilevelLearner.__init__(learner, pack, self.unmetered, self.starts["v"], self.starts["theta"])
        return learner

    def _train(self, recipe: Retraining, precondition: Preconditioner | None) -> None:
        inner, state = self.unmetered.inner, self.state
        if recipe.optimizer == "lbfgs":
            if parts := self.unmetered.parts():
                raise UsageError(f"a retraining by lbfgs cannot honour `{parts[0]}`: use sgd")
            most = math.ceil(recipe.passes)
            solution = lbfgs(inner, state.v, state.theta, recipe.tolerance, most, precondition)
            self.state = state.update(theta=solution.theta)
            self.meter.gradient += round(solution.evaluations * inner.rows)
            return
        if self.unmetered.start or self.unmetered.rates:  # the whole run is then one outer step
            steps = math.ceil(round(recipe.passes * inner.rows / min(recipe.batch_size, inner.rows), 6))
            run = [replace(recipe.baseline(), inner_steps=steps)] * len(state.v)
            self.method, self.progress = run[0].stack(run, like=state.theta), 0.0
            self.advance()
            return
        while (spent := self.meter.total / inner.rows) < recipe.passes:
            self.progress = spent / recipe.passes
            self.advance()

    def diagnostics(self) -> Scores:
        v, theta = self.state.v, self.state.theta
        with torch.no_grad():
            values = {name: loss.at(v, theta).value for name, loss in self._recorded.items()}
        return {name: figure.reshape(-1) for name, figure in {**values, **self.state.log}.items()}

    @cached_property
    def _recorded(self) -> dict[str, Objective]:
        """A final run's f and g. Every step and every method has the same sample."""
        if not self.pack.final:
            return {}
        generator = torch.Generator().manual_seed(self.pack.seed)
        objectives = {"f": self.unmetered.outer, "g": self.unmetered.inner}
        return {name: loss.sample(RECORDED_ROWS, generator) for name, loss in objectives.items()}
