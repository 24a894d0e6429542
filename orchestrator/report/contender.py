"""A winner or a control, with its runs. Every value that it gives is in the unit that is shown."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import CurvePoint, Run
from bisweep.search_spaces import Axis
from bisweep.search_spaces.axes import is_varied
from bisweep.search_spaces.method_space import show
from bisweep.settings import Value


@dataclass(eq=False)
class Contender:
    sweep: Results
    #: Its runs' group in that sweep.
    group: str
    method: str
    #: What JSON and CSV files call it, and what people read.
    name: str
    title: str
    #: The search's choice, or a control's run on the first seed. None if there is no candidate.
    chosen: Run | None
    #: The runs after selection, by seed, however they ended.
    runs: list[Run]
    #: The best so far of a search that has not ended.
    provisional: bool = False

    @property
    def note(self) -> str:
        return " (provisional)" * self.provisional

    @property
    def label(self) -> str:
        return self.title + self.note

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def lost(self) -> int:
        """How many of its seeds diverged or crashed."""
        return sum(run.status in ("diverged", "failed") for run in self.runs)

    @cached_property
    def deterministic(self) -> bool:
        """Whether several seeds ended alike in every figure but the time."""
        ends = [(run.test, run.metrics | {"seconds": None}) for run in self.finished]
        return len(ends) > 1 and all(end == ends[0] for end in ends)

    @cached_property
    def trials(self) -> list[Run]:
        return [run for run in self.sweep.trials if run.group == self.group]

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
        """Of the runs that finished; failing any, of the search's choice."""
        choice = [self.chosen] if self.chosen and self.chosen.role == "search" else []
        return [curve for curve in self.sweep.curves(self.finished or choice) if curve]

    def records(self, key: str) -> bool:
        return bool(self.curves) and (key == "steps" or key in self.curves[0][-1][1])

    def keys_from(self, prefix: str) -> list[str]:
        """Those of its curves that begin so."""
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
        return 100 if self.sweep.outline.display.score(key).per_cent else 1

    def value(self, run: Run, key: str) -> float | None:
        """`test_NAME` is a score on test, and any other key is the last point of a curve."""
        value = run.test.get(key.removeprefix("test_")) if key.startswith("test_") else run.metrics.get(key)
        return None if value is None else value * self.unit(key)

    def final_value(self, run: Run, key: str) -> float | None:
        """None for a run that stopped early: its last value is not the one that it would have ended on."""
        return self.value(run, key) if run.status == "finished" else None

    def by_seed(self, key: str) -> dict[int, float]:
        """Over the runs after selection."""
        return {run.seed: value for run in self.finished if (value := self.value(run, key)) is not None}

    def at_selection(self, key: str) -> float | None:
        """The mean over the search's choice and, if it was confirmed, its runs on further seeds."""
        if self.chosen is None:
            return None
        again = [run for run in self.sweep.confirmations(self.group) if run.repeats(self.chosen)]
        values = {run.seed: self.final_value(run, key) for run in again}
        values[self.chosen.seed] = self.value(self.chosen, key)
        known = [value for value in values.values() if value is not None]
        return statistics.fmean(known) if known else None


def column(curve: Sequence[CurvePoint], key: str) -> np.ndarray:
    """NaN where the figure is missing."""
    return np.array([step if key == "steps" else figures.get(key) for step, figures in curve], dtype=float)


def short(value: Value) -> str:
    return show(float(f"{value:.4g}")) if isinstance(value, float) else str(value)
