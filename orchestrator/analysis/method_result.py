"""A winner or a control, with its runs. Every value that it gives is in the unit that is shown."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.searches import Search
from bisweep.orchestrator.model.run import CurvePoint, Run
from bisweep.search_spaces.axes import Axis, is_varied
from bisweep.search_spaces.method_space import short
from bisweep.tasks.display import RETRAINED


@dataclass(eq=False)
class MethodResult:
    sweep: Results
    #: Its runs' group in that sweep.
    group: str
    method: str
    #: What JSON and CSV files call it, and what people read.
    name: str
    title: str
    #: The recommended trial, or a control's run on the first seed. None if there is no candidate.
    chosen: Run | None
    #: The runs after selection, by seed, however they ended.
    runs: list[Run]
    #: The best so far of a search that has not ended.
    provisional: bool = False

    @property
    def note(self) -> str:
        return " (provisional)" if self.provisional else ""

    @property
    def label(self) -> str:
        return self.title + self.note

    @property
    def is_control(self) -> bool:
        return bool(self.runs) and self.runs[0].role == "control"

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @cached_property
    def deterministic(self) -> bool:
        """Whether several seeds ended alike in every figure but the time."""
        ends = [(run.test, run.metrics | {"seconds": None}) for run in self.finished]
        return len(ends) > 1 and all(end == ends[0] for end in ends)

    @cached_property
    def trials(self) -> list[Run]:
        """Those of all its searches."""
        return [run for run in self.sweep.trials if run.group == self.group]

    @cached_property
    def searches(self) -> list[Search]:
        return [] if self.is_control else self.sweep.searches(self.group)

    @cached_property
    def searched(self) -> dict[str, Axis]:
        """The axes that hold more than one value."""
        axes = self.sweep.axes(self.group).items()
        return {name: axis for name, axis in axes if is_varied(axis)}

    def searched_settings(self, run: Run) -> str:
        names = (name for name in self.searched if name in run.settings)
        return (
            ", ".join(f"{name} = {short(run.settings[name])}" for name in names) or "(nothing was searched)"
        )

    @cached_property
    def curves(self) -> list[list[CurvePoint]]:
        """Those of the runs that finished; failing any, that of the search's choice."""
        choice = [self.chosen] if self.chosen and self.chosen.role == "search" else []
        return [curve for curve in self.sweep.curves(self.finished or choice) if curve]

    def records(self, key: str) -> bool:
        return bool(self.curves) and (key == "steps" or key in self.curves[0][-1][1])

    def keys_from(self, prefix: str) -> list[str]:
        """The keys of its curves that begin so."""
        return [key for key in self.curves[0][-1][1] if key.startswith(prefix)] if self.curves else []

    def band(self, key: str, against: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """x, the mean and its standard error, at the steps of the seed that took the fewest."""
        steps = column(min(self.curves, key=lambda curve: curve[-1][0]), "steps")
        xs, ys = (
            np.array([np.interp(steps, column(curve, "steps"), column(curve, name)) for curve in self.curves])
            for name in (against, key)
        )
        ys *= self.unit(key)
        error = ys.std(axis=0, ddof=1) / np.sqrt(len(ys)) if len(ys) > 1 else np.zeros(len(steps))
        return xs.mean(axis=0), ys.mean(axis=0), error

    def unit(self, key: str) -> int:
        return 100 if self.sweep.spec.display.score(key).per_cent else 1

    def value(self, run: Run, key: str) -> float | None:
        """A run's score. A control that trains θ plainly has one score, which stands for both kinds."""
        value = run.score(key)
        if value is None and self.is_control and not run.frozen_v:
            value = run.score(key.replace(RETRAINED, "", 1))
        return None if value is None else value * self.unit(key)

    def final_value(self, run: Run | None, key: str) -> float | None:
        """A run's score, unless it stopped early and so never reached its last value."""
        return self.value(run, key) if run and run.status == "finished" else None

    def by_seed(self, key: str) -> dict[int, float]:
        """The finite scores of the runs after selection."""
        return {run.seed: value for run in self.finished if (value := self.value(run, key)) is not None}

    def by_search(self, key: str) -> dict[int, float]:
        """The finite scores of its searches; for a control, those of the same seeds."""
        if self.is_control:
            return self.by_seed(key)
        if not any(search.has_result for search in self.searches):
            return {}
        scores = enumerate(search.score(key) * self.unit(key) for search in self.searches)
        return {number: score for number, score in scores if not math.isnan(score)}

    def lost(self, key: str) -> int:
        """How many of its seeds diverged, crashed or have no finite score of this name."""
        return sum(run.status != "unfinished" and self.final_value(run, key) is None for run in self.runs)

    def confirmed(self, key: str) -> list[float]:
        """The finite scores that confirmed its choice. After a single search, the trial's own is one."""
        if self.chosen is None:
            return []
        runs = [run for run in self.sweep.confirmations(self.group) if run.repeats(self.chosen)]
        values = (
            self.final_value(run, key)
            for run in (runs if self.sweep.spec.is_repeated else [self.chosen, *runs])
        )
        return [value for value in values if value is not None]

    def at_selection(self, key: str) -> float | None:
        """The mean over its searches' choices, or over the seeds of a single search's choice."""
        if self.chosen is None:
            return None
        if self.sweep.spec.is_repeated:
            values = [self.value(search.trial, key) for search in self.searches if search.trial]
        else:
            values = [*self.confirmed(key)]
        known = [value for value in values or [self.value(self.chosen, key)] if value is not None]
        return statistics.fmean(known) if known else None


def column(curve: Sequence[CurvePoint], key: str) -> np.ndarray:
    """One figure of a curve, with NaN where it is missing."""
    return np.array([step if key == "steps" else figures.get(key) for step, figures in curve], dtype=float)
