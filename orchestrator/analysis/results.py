"""A sweep's folder, read back: its runs, curves, winners and controls. Needs neither Ray nor MLflow."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from bisweep.errors import UnknownName, UsageError
from bisweep.orchestrator.analysis.caveats import caveats
from bisweep.orchestrator.analysis.searches import Search, searches_of
from bisweep.orchestrator.model.run import BLACK_BOX, FROZEN_PREFIX, FROZEN_V, START, CurvePoint, Run
from bisweep.orchestrator.model.spec import SweepSpec
from bisweep.orchestrator.search.selection import CONFIRMING_SEEDS, FRESH_SEEDS
from bisweep.orchestrator.search.widening import current_axes
from bisweep.orchestrator.store.databases import damage
from bisweep.orchestrator.store.folder import COMPARISON, RESULT, SPEC, read_spec, sweep_folders
from bisweep.orchestrator.store.learned import read_variables
from bisweep.orchestrator.store.ledger import FILE, Ledger
from bisweep.search_spaces.axes import Axis

if TYPE_CHECKING:
    import optuna


class Results:
    """A folder of `sweep` or `compare`, read back. It may still be running, or have been interrupted.

    A `group` is a method's name, or after `--by` a name such as `bome[eta=0.1]`. For a comparison of several
    tasks, `tasks` has the `Results` of each, and `frame` joins them.

    Args:
        folder: The command's `out`.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().resolve()
        parts = {name: path for name, path in sweep_folders(self.folder).items() if (path / SPEC).exists()}
        self._parts = parts if (self.folder / COMPARISON).exists() else {}
        if len(parts) < 2:
            self.folder = next(iter(parts.values()), self.folder)
            _ = self.runs  # so that they are all of one moment, and a fault shows here

    @cached_property
    def tasks(self) -> dict[str, "Results"]:
        """The results on each task, by its key in the comparison."""
        return {name: Results(path) for name, path in self._parts.items()} or {self.spec.task: self}

    @cached_property
    def spec(self) -> SweepSpec:
        if len(self._parts) > 1:
            raise UsageError(
                f"{self.folder} has several tasks; take one, such as .tasks[{next(iter(self._parts))!r}]"
            )
        return read_spec(self.folder)

    @cached_property
    def complete(self) -> bool:
        """Whether all is done. A sweep has no result file while it has work to do."""
        return (self.folder / RESULT).exists()

    @cached_property
    def runs(self) -> list[Run]:
        """Every run that counts."""
        counts = defaultdict(int, {name: group.searches for name, group in self.spec.groups.items()})
        return [
            run
            for run in self._stored
            if not run.superseded and (run.search is None or run.search < counts[run.group])
        ]

    @cached_property
    def superseded(self) -> list[Run]:
        """The runs of a method or a control from before it was edited."""
        return [run for run in self._stored if run.superseded]

    @cached_property
    def trials(self) -> list[Run]:
        """The runs of the searches."""
        return [run for group in self.spec.groups for run in self.trials_of(group)]

    def frame(self) -> pd.DataFrame:
        """A row for each run, with a column for each of its settings, last metrics and test scores."""
        if len(self._parts) > 1:
            frames = [part.frame().assign(task=name) for name, part in self.tasks.items()]
            return pd.concat(frames, ignore_index=True)
        names = (
            "role",
            "group",
            "method",
            "search",
            "seed",
            "status",
            "best_of_search",
            "winner",
            "steps",
            "seconds",
        )
        rows = []
        for run in self.runs:
            about = {"task": self.spec.task} | {name: getattr(run, name) for name in names}
            rows.append(
                about
                | run.settings
                | run.metrics
                | {f"test_{name}": x for name, x in run.test.items()}
                | about
            )
        return pd.DataFrame(rows, columns=None if rows else ["task", *names]).astype({"search": "Int64"})

    def curves(self, runs: Sequence[Run]) -> list[list[CurvePoint]]:
        """For each of the `runs`, its steps with their figures."""
        with closing(Ledger(self.folder, writing=False, with_runs=False)) as ledger:
            return [[(step, figures) for step, _, figures in ledger.points(run.key)] for run in runs]

    def axes(self, group: str) -> dict[str, Axis]:
        """What was searched, with each range as far as it widened."""
        return current_axes(self.spec.groups[self._known(group)].axes, self.trials_of(group))

    def study(self, group: str) -> "optuna.Study":
        """The group's trials as an Optuna study, for Optuna's plots. Each has the user attribute `search`."""
        from bisweep.orchestrator.search.study import RunStudy, exported_study, quiet_optuna

        axes, trials = self.axes(group), self.trials_of(group)
        with quiet_optuna():
            exported = exported_study(self.folder, group, trials) if self.complete else None
            return exported or RunStudy(group, self.spec.criterion, axes, trials).optuna

    def winners(self) -> dict[str, Run | None]:
        """Each group's selected trial; None before selection, or if none of its trials finished."""
        return {group: self._winners.get(group) for group in self.spec.groups}

    def searches(self, group: str) -> list[Search]:
        """Each of the group's searches: its best `trial`, and that trial's `final` run on test."""
        if self.spec.is_repeated:
            return self._searches[self._known(group)]
        return [Search(self._winners.get(group), next(iter(self.finals(group)), None), None)]

    def confirmations(self, group: str) -> list[Run]:
        """The runs of the group's best trials on further seeds."""
        seeds = FRESH_SEEDS if self.spec.is_repeated else CONFIRMING_SEEDS
        return [run for run in self._by_place["confirm", self._known(group)] if run.seed in seeds]

    def finals(self, group: str) -> list[Run]:
        """The winner's runs, by seed. Those of a winner that has been displaced are left out."""
        winner = self._winners.get(self._known(group))
        return [
            run
            for run in self._by_place["final", group]
            if winner and run.is_showcase and run.repeats(winner)
        ]

    def learned(self, group: str, seed: int = 0) -> dict[str, Any]:
        """`v`, `theta` and any `retrained_theta` of the winner's run on this seed."""
        runs = {run.seed: run for run in self.finals(group) if run.status == "finished"}
        if seed not in runs:
            raise UsageError(
                f"{group}'s winner has no finished run on seed {seed}; it has {sorted(runs) or 'none'}"
            )
        return read_variables(self.folder, runs[seed].key)

    def earlier_winners(self, group: str) -> list[list[Run]]:
        """The runs on test of each winner that a wider search, or an edit of the method, has displaced."""
        current, earlier = {run.key for run in self.finals(group)}, list[list[Run]]()
        for run in (*self.superseded, *self._by_place["final", group]):
            if (
                (run.role, run.group) == ("final", group)
                and run.is_showcase
                and run.test
                and run.key not in current
            ):
                if same := next((runs for runs in earlier if run.repeats(runs[0])), None):
                    same.append(run)
                else:
                    earlier.append([run])
        return earlier

    def test_openings(self) -> dict[str, int]:
        """For each group, how many winners of one search have been scored on test."""
        if not self.spec.is_repeated:
            return {
                group: len(self.earlier_winners(group)) + any(run.test for run in self.finals(group))
                for group in self.spec.groups
            }
        opened: dict[str, list[int | None]] = defaultdict(list)
        for run in self._stored:
            if run.scores_a_search and run.test:
                opened[run.group].append(run.search)
        return {group: max(map(opened[group].count, opened[group]), default=0) for group in self.spec.groups}

    def controls(self) -> dict[str, list[Run]]:
        """Each control's runs, by seed."""
        spec, controls = self.spec, dict[str, list[Run]]()
        for run in self.runs:
            winner = self._winners.get(run.group.removeprefix(FROZEN_PREFIX))
            if (
                run.role == "control"
                and run.group != START
                and (not run.frozen_v or (winner and run.settings == winner.settings))
            ):
                controls.setdefault(run.group, []).append(run)
        # More trials give `black_box` more passes, and other methods may have called for more searches.
        seeds = (
            max(group.searches for group in spec.groups.values()) if spec.is_repeated else spec.seeds or None
        )
        for name in controls.keys() & {FROZEN_V, BLACK_BOX}:
            controls[name] = [run for run in controls[name] if run.settings == controls[name][-1].settings][
                :seeds
            ]
        return controls

    def failures(self) -> list[Run]:
        """The runs that crashed, of any role."""
        later = [*self.controls().values(), self._by_place["control", START]]
        for group in self.spec.groups:
            later += [self.confirmations(group), self.finals(group)]
            later += [
                [search.final]
                for search in self.searches(group)
                if search.final and search.final.scores_a_search
            ]
        return [run for runs in (self.trials, *later) for run in runs if run.status == "failed"]

    def warnings(self) -> list[str]:
        """What makes the comparison less fair than it could be."""
        reopened = [
            f"test has been opened {count} times for {group}, so its test score may flatter it. "
            "--seeds 0 searches without opening test"
            for group, count in self.test_openings().items()
            if count > 1
        ]
        return [*caveats(self.spec, self.trials), *reopened, *self.spec.lasting_warnings.values()]

    @cached_property
    def _stored(self) -> list[Run]:
        criterion = self.spec.criterion
        if problem := damage(self.folder / FILE, "runs", filled=self.complete):
            raise UsageError(
                f"cannot read {self.folder / FILE}: {problem}. "
                "Run the sweep's own command again, which rebuilds it from MLflow as far as it can."
            )
        with closing(Ledger(self.folder, writing=False)) as ledger:
            runs = ledger.every_run()
        for run in runs:
            criterion.check_test(run)
        return runs

    @cached_property
    def _by_place(self) -> dict[tuple[str, str], list[Run]]:
        by_place: dict[tuple[str, str], list[Run]] = defaultdict(list)
        for run in self.runs:
            by_place[run.role, run.group].append(run)
        return by_place

    @cached_property
    def _winners(self) -> dict[str, Run]:
        return {run.group: run for run in self.trials if run.winner}

    @cached_property
    def _searches(self) -> dict[str, list[Search]]:
        return searches_of(self.runs, {name: group.searches for name, group in self.spec.groups.items()})

    def trials_of(self, group: str) -> list[Run]:
        """A group's trials by search, and then in the order of their proposal."""
        return sorted(self._by_place["search", group], key=lambda run: run.search or 0)

    def _known(self, group: str) -> str:
        if group not in self.spec.groups:
            raise UnknownName("method of this sweep", group, self.spec.groups)
        return group
