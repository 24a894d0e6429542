"""A sweep folder, read back: its runs, curves, winners and controls. Needs neither Ray nor MLflow."""

import math
import statistics
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from bisweep.orchestrator.record.fairness import fairness_warnings
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.manifest import RESULT, read_manifest
from bisweep.orchestrator.record.trial import FROZEN_PREFIX, CurvePoint, Run


class Results:
    """Works on a sweep that is still running, or was interrupted."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self.manifest = read_manifest(self.folder)
        self.plan = self.manifest.plan
        #: A sweep removes its result file when it starts, and writes it when all is done.
        self.complete = (self.folder / RESULT).exists()
        with closing(Ledger(self.folder)) as ledger:
            self.runs = ledger.runs()
        self.trials = [run for group in self.plan["groups"] for run in self._of("search", group)]

    def curves(self, runs: Sequence[Run]) -> list[list[CurvePoint]]:
        with closing(Ledger(self.folder)) as ledger:
            return [[(step, figures) for step, _, figures in ledger.points(run.key)] for run in runs]

    def winners(self) -> dict[str, Run | None]:
        """Each group's selected trial; None before selection, or if none of its trials finished."""
        selected = {run.group: run for run in self.trials if run.winner}
        return {group: selected.get(group) for group in self.plan["groups"]}

    def finals(self, group: str) -> list[Run]:
        """The winner's runs, by seed. Those of a winner that a wider grid has displaced are left out."""
        winner = self.winners()[group]
        return [run for run in self._of("final", group) if winner and run.settings == winner.settings]

    def controls(self) -> dict[str, list[Run]]:
        """Each control's runs, by seed."""
        winners, controls = self.winners(), dict[str, list[Run]]()
        for run in self.runs:
            winner = winners.get(run.group.removeprefix(FROZEN_PREFIX))
            if run.role == "control" and (not run.frozen_v or (winner and run.settings == winner.settings)):
                controls.setdefault(run.group, []).append(run)
        return controls

    def failures(self) -> list[Run]:
        reported = [
            run
            for runs in (*map(self.finals, self.plan["groups"]), *self.controls().values())
            for run in runs
        ]
        return [run for run in (*self.trials, *reported) if run.status == "failed"]

    def warnings(self) -> list[str]:
        return fairness_warnings(self.plan, self.trials)

    def summary(self, models: dict[str, str] | None = None) -> dict[str, Any]:
        """What `bisweep sweep --json` prints. `models` maps a run's key to its model's URI."""
        task, models = self.plan["task"], models or {}
        return {
            "task": task,
            "criterion": self.plan["criterion"],
            "trials": [run.as_trial(task) for run in self.trials],
            "winners": {
                group: winner and _entry(winner, self.finals(group), models)
                for group, winner in self.winners().items()
            },
            "controls": {name: _entry(runs[0], runs, models) for name, runs in self.controls().items()},
            "failures": [{"role": run.role, **run.as_trial(task)} for run in self.failures()],
            "warnings": self.warnings(),
            "training_seconds": sum(run.seconds for run in self.runs),
            "out": str(self.folder),
        }

    def _of(self, role: str, group: str) -> list[Run]:
        return [run for run in self.runs if run.role == role and run.group == group]


def mean_and_error(values: Sequence[float]) -> dict[str, Any]:
    """One value has no standard error."""
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "se": error, "n": len(values)}


def _entry(chosen: Run, runs: Sequence[Run], models: dict[str, str]) -> dict[str, Any]:
    scores: dict[str, list[float]] = {}
    for run in runs:
        for name, value in run.test.items():
            if value is not None:
                scores.setdefault(name, []).append(value)
    return {
        "settings": chosen.settings,
        # A stream's control is scored on test alone, and those figures belong under "test".
        "metrics": {name: value for name, value in chosen.metrics.items() if not name.startswith("test")},
        "test": {name: mean_and_error(values) for name, values in scores.items()},
        "seeds": [
            {"seed": run.seed, "status": run.status, "test": run.test, "model": models.get(run.key)}
            | {name: value for name, value in run.details.items() if name == "accuracy_matrix"}
            for run in runs
        ],
    }
