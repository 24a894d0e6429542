"""Finds, before any work, the settings under which one step would cost far more than the whole budget."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from bisweep.errors import UsageError
from bisweep.methods import Meter, Method, Settings, StochasticMethod
from bisweep.orchestrator.model.budget import Budget
from bisweep.registry import is_built_in
from bisweep.tasks import BilevelLearner, Pack, Task
from bisweep.tasks.call_trace import trace_calls

#: Each of these counts oracle calls that every outer step makes.
_LOOP_LENGTHS = ("inner_steps", "solver_steps")
#: A call is taken to cost at most this many passes, as one on a validation split larger than train does.
_DEAREST_CALL = 5


@dataclass
class StepCosts:
    """What one step costs on a task. `plain` is a method with which its data may be loaded."""

    task: Task
    budget: Budget
    plain: Settings
    _affordable: dict[object, bool] = field(default_factory=dict)

    def check(self, method: Settings, points: Iterable[Mapping[str, Any]]) -> None:
        """Refuse a loop that is too long even at one oracle call a turn."""
        for values in ({**method.values(), **point} for point in points if self._applies):
            for name in _LOOP_LENGTHS:
                if isinstance(turns := values.get(name), int) and turns > self.budget.dearest_step:
                    rows = self._rows[1]
                    batch = values.get("batch_size") or getattr(self.task, "step_rows", 0) or rows
                    if (passes := turns * min(batch, rows) / rows) > self.budget.dearest_step:
                        raise UsageError(
                            f"with {name}={turns}, one step of {method.name} costs at least {passes:.3g} "
                            f"passes, and the whole budget is {self.budget}. Lower {name}, or raise --cost"
                        )

    def affords(self, config: Settings) -> bool:
        """Whether the budget holds a step. Only a built-in method is asked, since a user's may hang."""
        if not (self._applies and isinstance(config, Method) and is_built_in(type(config))):
            return True
        if (key := (config.name, *config.shared_values().items())) not in self._affordable:
            limit = self.budget.dearest_step
            is_short = _rows_of_a_step(config, (1, 1)) * _DEAREST_CALL <= limit  # which spares loading data
            self._affordable[key] = is_short or self._passes(config) <= limit
        return self._affordable[key]

    @property
    def _applies(self) -> bool:
        return bool(self.budget.passes) and not self.task.is_stream

    @cached_property
    def _rows(self) -> tuple[int, int]:
        """Those of f and of g."""
        learner = self.task.learner(Pack([self.plain]))
        outer = learner.unmetered.outer.rows if isinstance(learner, BilevelLearner) else learner.rows_per_pass
        return outer, learner.rows_per_pass

    def _passes(self, config: Method) -> float:
        (outer, inner), batch = self._rows, getattr(self.task, "step_rows", 0)
        if batch and not isinstance(config, StochasticMethod):
            return _rows_of_a_step(config, (min(outer, batch), min(inner, batch))) / inner
        return _rows_of_a_step(config, self._rows) / inner


def _rows_of_a_step(config: Method, rows: tuple[int, int]) -> int:
    """The rows that the first step would touch, counted on a problem of one number."""
    meter = Meter()
    next(trace_calls(config, rows, narrow=lambda problem, step: meter.watch(problem)))
    return meter.total
