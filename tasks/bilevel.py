"""The learner of every task that is one bilevel problem."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from bisweep.methods import Method, Objective, Problem, State
from bisweep.tasks.base import Learner, Pack, Scores

#: A final run records f and g on at most this many data rows.
RECORDED_ROWS = 1024


class BilevelLearner(Learner):
    """Runs the pack's method on `problem` from `v0` and `theta0`, which are on the `pack`'s device."""

    def __init__(self, pack: Pack, problem: Problem, v0: Tensor, theta0: Tensor) -> None:
        super().__init__(pack)
        problem = problem.shaped(v0.shape, theta0.shape)
        v, theta = (start.detach().reshape(1, -1).repeat(len(pack.rows), 1) for start in (v0, theta0))
        rows = cast(Sequence[Method], pack.rows)
        self.method = rows[0].stack(rows, like=theta)
        self.problem = self.meter.watch(problem.with_v_frozen(v) if pack.frozen_v else problem)
        #: For scoring, which is not the method's work.
        self.unmetered = problem
        self._shapes = {"v": v0.shape, "theta": theta0.shape}
        self.rows_per_pass = problem.inner.rows
        self.state = self.method.start(self.problem, v, theta, pack.seed)

    def advance(self) -> None:
        self.state = self.method.advance(self.problem, self.state.with_progress(self.progress))

    def diverged(self) -> Tensor:
        return self.state.diverged()

    def save(self, row: int) -> dict[str, Any]:
        return self.state.save(row)

    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self.state = State.load(rows, self.pack.device)

    def learned(self, row: int) -> dict[str, Any]:
        flat = {"v": self.state.v[row], "theta": self.state.theta[row]}
        return {name: flat[name].reshape(shape).to("cpu", copy=True) for name, shape in self._shapes.items()}

    def diagnostics(self) -> Scores:
        with torch.no_grad():
            values = {
                name: each.at(self.state.v, self.state.theta).value for name, each in self._recorded.items()
            }
        return {name: figure.reshape(-1) for name, figure in {**values, **self.state.log}.items()}

    @cached_property
    def _recorded(self) -> dict[str, Objective]:
        """A final run's f and g. Every step and every method has the same sample."""
        if not self.pack.final:
            return {}
        generator = torch.Generator().manual_seed(self.pack.seed)
        objectives = {"f": self.unmetered.outer, "g": self.unmetered.inner}
        return {name: each.sample(RECORDED_ROWS, generator) for name, each in objectives.items()}
