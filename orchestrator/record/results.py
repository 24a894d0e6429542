"""A sweep folder, read back: its runs, curves, winners and controls. Needs neither Ray nor MLflow."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from bisweep.errors import UnknownName, UsageError
from bisweep.orchestrator.record.caveats import caveats
from bisweep.orchestrator.record.databases import damage
from bisweep.orchestrator.record.learned import VARIABLES, learned_path
from bisweep.orchestrator.record.ledger import FILE, Ledger
from bisweep.orchestrator.record.manifest import RESULT, read_manifest
from bisweep.orchestrator.record.trial import FROZEN_PREFIX, CurvePoint, Run
from bisweep.orchestrator.search.widening import current_axes
from bisweep.search_spaces import Axis

if TYPE_CHECKING:
    import optuna


class Results:
    """A sweep's folder, read back. The sweep may still be running, or have been interrupted.

    A `group` is a method's name, or after `--by` a name such as `bome[eta=0.1]`.

    Args:
        folder: The sweep's `out`; in a comparison, `out/TASK`.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self.manifest = read_manifest(self.folder)
        self.outline = self.manifest.outline
        #: The outline as JSON.
        self.plan = self.manifest.plan
        #: A sweep removes its result file when it has work to do, and writes it when all is done.
        self.complete = (self.folder / RESULT).exists()
        if problem := damage(self.folder / FILE, "runs", filled=self.complete):
            raise UsageError(
                f"cannot read {self.folder / FILE}: {problem}. "
                "Run the sweep's own command again, which rebuilds it from MLflow as far as it can."
            )
        with closing(Ledger(self.folder, writing=False)) as ledger:
            self.runs = ledger.runs()
            #: The runs of a method from before it was edited.
            self.superseded = [run for run in ledger.every_run() if run.superseded]
        self._by_place: dict[tuple[str, str], list[Run]] = defaultdict(list)
        for run in self.runs:
            self._by_place[run.role, run.group].append(run)
        #: The runs of the search.
        self.trials = [run for group in self.outline.groups for run in self._by_place["search", group]]

    def curves(self, runs: Sequence[Run]) -> list[list[CurvePoint]]:
        """For each of the `runs`, its steps with their figures."""
        with closing(Ledger(self.folder, writing=False)) as ledger:
            return [[(step, figures) for step, _, figures in ledger.points(run.key)] for run in runs]

    def axes(self, group: str) -> dict[str, Axis]:
        """What was searched, with each range as far as it widened."""
        return current_axes(self.outline.groups[self._known(group)].axes, self._by_place["search", group])

    def study(self, group: str) -> "optuna.Study":
        """The group's search as an Optuna study, for Optuna's plots and importances."""
        from bisweep.orchestrator.search.study import read_study

        return read_study(self.folder, self.outline, group, self.axes(group), self._by_place["search", group])

    def winners(self) -> dict[str, Run | None]:
        """Each group's selected trial; None before selection, or if none of its trials finished."""
        selected = {run.group: run for run in self.trials if run.winner}
        return {group: selected.get(group) for group in self.outline.groups}

    def confirmations(self, group: str) -> list[Run]:
        """The runs of the group's best trials on further seeds."""
        return self._by_place["confirm", self._known(group)]

    def finals(self, group: str) -> list[Run]:
        """The winner's runs, by seed. Those of a winner that has been displaced are left out."""
        winner = self.winners()[self._known(group)]
        return [run for run in self._by_place["final", group] if winner and run.repeats(winner)]

    def learned(self, group: str, seed: int = 0) -> dict[str, Any]:
        """`v` and `theta` as the winner's run on this seed left them: tensors, or dictionaries of tensors."""
        runs = {run.seed: run for run in self.finals(group) if run.status == "finished"}
        if seed not in runs:
            raise UsageError(
                f"{group}'s winner has no finished run on seed {seed}; it has {sorted(runs) or 'none'}"
            )
        if not (path := learned_path(self.folder, runs[seed].key, VARIABLES)).exists():
            raise UsageError(f"{path} is missing. Runs of bisweep 0.1 kept their model, but not v and θ.")
        return {
            name: value for name, value in torch.load(path, weights_only=True).items() if name != "format"
        }

    def earlier_winners(self, group: str) -> list[list[Run]]:
        """The runs on test of each winner that a wider search, or an edit of the method, has displaced."""
        current, earlier = {run.key for run in self.finals(group)}, list[list[Run]]()
        for run in (*self.superseded, *self._by_place["final", group]):
            if (run.role, run.group) == ("final", group) and run.test and run.key not in current:
                if same := next((runs for runs in earlier if run.repeats(runs[0])), None):
                    same.append(run)
                else:
                    earlier.append([run])
        return earlier

    def test_openings(self) -> dict[str, int]:
        """For each group, how many winners have been scored on test."""
        return {
            group: len(self.earlier_winners(group)) + any(run.test for run in self.finals(group))
            for group in self.outline.groups
        }

    def controls(self) -> dict[str, list[Run]]:
        """Each control's runs, by seed."""
        winners, controls = self.winners(), dict[str, list[Run]]()
        for run in self.runs:
            winner = winners.get(run.group.removeprefix(FROZEN_PREFIX))
            if run.role == "control" and (not run.frozen_v or (winner and run.settings == winner.settings)):
                controls.setdefault(run.group, []).append(run)
        return controls

    def failures(self) -> list[Run]:
        """The runs that crashed, of any role."""
        groups = self.outline.groups
        later = (*map(self.confirmations, groups), *map(self.finals, groups), *self.controls().values())
        return [run for runs in (self.trials, *later) for run in runs if run.status == "failed"]

    def warnings(self) -> list[str]:
        """What makes the comparison less fair than it could be."""
        reopened = [
            f"test has been opened {count} times for {group}, so its test score may flatter it. "
            "--seeds 0 searches without opening test"
            for group, count in self.test_openings().items()
            if count > 1
        ]
        lasting = list(self.manifest.lasting_warnings.values())
        return (
            caveats(self.outline, self.trials, {name: self.axes(name) for name in self.outline.groups})
            + reopened
            + lasting
        )

    def summary(self, models: dict[str, str] | None = None) -> dict[str, Any]:
        """What `bisweep sweep --json` prints. `models` maps a run's key to its model's URI."""
        task, models = self.outline.task, models or {}
        return {
            "task": task,
            "criterion": self.outline.criterion,
            "trials": [run.as_trial(task) for run in self.trials],
            "winners": {
                group: winner and self._entry(winner, self.finals(group), models) | self._confirmation(winner)
                for group, winner in self.winners().items()
            },
            "controls": {name: self._entry(runs[0], runs, models) for name, runs in self.controls().items()},
            "left_out": self.outline.left_out,
            "test_openings": self.test_openings(),
            "earlier_winners": {
                group: [self._entry(runs[0], runs, models) for runs in earlier]
                for group in self.outline.groups
                if (earlier := self.earlier_winners(group))
            },
            "failures": [{"role": run.role, **run.as_trial(task)} for run in self.failures()],
            "warnings": self.warnings(),
            "training_seconds": sum(run.seconds for run in self.runs),
            "out": str(self.folder),
        }

    def _known(self, group: str) -> str:
        if group not in self.outline.groups:
            raise UnknownName("method of this sweep", group, self.outline.groups)
        return group

    def _confirmation(self, winner: Run) -> dict[str, Any]:
        repeats = [run for run in self.confirmations(winner.group) if run.repeats(winner)]
        values = [run.metrics[self.outline.criterion] or 0.0 for run in (winner, *repeats)]
        return {"confirmation": mean_and_error(values)} if repeats else {}

    def _entry(self, chosen: Run, runs: Sequence[Run], models: dict[str, str]) -> dict[str, Any]:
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
                | {name: value for name, value in run.details.items() if name in self.outline.display.printed}
                for run in runs
            ],
        }


def mean_and_error(values: Sequence[float]) -> dict[str, Any]:
    """One value has no standard error."""
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "se": error, "n": len(values)}
