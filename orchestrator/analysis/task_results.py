"""The winners and controls of one task, from one sweep or from several that can be set side by side."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from bisweep.errors import UnknownName, UsageError
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.searches import higher_is_better, test_keys, usual_measure
from bisweep.orchestrator.model.run import BLACK_BOX, FROZEN_PREFIX, FROZEN_V
from bisweep.orchestrator.search.selection import leaders
from bisweep.search_spaces.method_space import show
from bisweep.tasks.display import bare

#: Of the settings that tell two sets of results on one task apart. Past it, their folders do.
_LONGEST_LABEL = 40
_CONTROL_TITLES = {FROZEN_V: "v frozen", BLACK_BOX: "black-box search"}


class TaskResults:
    """`methods` are those to keep, and `metric` names the score to rank them on."""

    def __init__(
        self, sweeps: Sequence[Results], methods: Sequence[str] | None = None, metric: str | None = None
    ) -> None:
        self.sweeps = sweeps
        self.spec, self.display = sweeps[0].spec, sweeps[0].spec.display
        self.name, self.criterion = self.spec.task, self.spec.criterion.name

        everyone = [winner for sweep in sweeps for winner in _winners(sweep)]
        self.winners = [
            winner for winner in everyone if methods is None or {winner.method, winner.group} & {*methods}
        ]
        _tell_apart(self.winners, sweeps)
        #: Why each of these methods has no place in the ranking.
        self.left_out = {
            method: reason
            for sweep in sweeps
            for method, reason in sweep.spec.left_out.items()
            if (methods is None or method in methods) and all(winner.method != method for winner in everyone)
        }
        #: The runs of a winner's own settings with v held still, by the winner's name.
        self.frozen: dict[str, MethodResult] = {}
        self.controls: list[MethodResult] = []
        for sweep in sweeps:
            self._add_controls(sweep)

        #: Whether selection is over, and the winners have run on their seeds.
        opened = all(sweep.spec.seeds for sweep in sweeps) and any(winner.runs for winner in self.winners)
        self.scored = opened and not self.unfinished
        #: Whether the unit of replication is a whole search, rather than a seed of the settings found.
        self.is_repeated = all(sweep.spec.is_repeated for sweep in sweeps)
        #: The key on which methods are ranked.
        self.measure = (
            self._asked(metric) if metric else usual_measure(self.spec, self.test_keys if self.scored else [])
        )

    @cached_property
    def unfinished(self) -> str:
        """A sentence that says how far the sweep has come; empty once it is over."""
        going = [sweep for sweep in self.sweeps if not sweep.complete]
        if not going:
            return ""
        ended = sum(run.status != "unfinished" for sweep in going for run in sweep.trials)
        planned = sum(
            group.trials * group.searches for sweep in going for group in sweep.spec.groups.values()
        )
        later = [run.status != "unfinished" for sweep in going for run in sweep.runs if run.role != "search"]
        finals = f", and {sum(later)} of {len(later)} runs of winners and controls" if later else ""
        return (
            f"This sweep is unfinished: {ended} of {planned} trials have ended{finals}. Figures may change."
        )

    @cached_property
    def test_keys(self) -> list[str]:
        """The test scores that were recorded."""
        return test_keys(
            self.spec, (run for result in (*self.winners, *self.controls) for run in result.finished)
        )

    @property
    def test_titles(self) -> list[str]:
        return [self.display.title(key) for key in self.test_keys]

    @cached_property
    def by_criterion(self) -> list[MethodResult]:
        """The winners that exist, from the best at selection to the worst."""
        found = [winner for winner in self.winners if winner.chosen]
        return sorted(
            found, key=lambda winner: self.spec.criterion.sign * (winner.at_selection(self.criterion) or 0.0)
        )

    @cached_property
    def curve_key(self) -> str:
        """The task's own criterion, or its counterpart where final runs are followed on test alone."""
        on_test = f"test_{bare(self.spec.criterion.own)}"
        return on_test if any(winner.records(on_test) for winner in self.winners) else self.spec.criterion.own

    @cached_property
    def provenance(self) -> dict[str, list[str]]:
        """What the runs were made with, such as their `device`: every value under each name."""
        found: dict[str, list[str]] = {}
        pairs = (pair for sweep in self.sweeps for run in sweep.runs for pair in run.provenance.items())
        for name, value in dict.fromkeys(pairs):
            found.setdefault(name, []).append(value)
        return found

    def control(self, name: str) -> MethodResult | None:
        return next((control for control in self.controls if control.name == name), None)

    def higher_is_better(self, key: str) -> bool | None:
        return higher_is_better(self.spec, key)

    def scores(self, result: MethodResult, key: str = "") -> dict[int, float]:
        """Its scores by search or by seed. Until test is opened there is one figure: that of selection."""
        key = key or self.measure
        if self.scored:
            return result.by_search(key) if self.is_repeated else result.by_seed(key)
        value = result.at_selection(key)
        return {} if value is None else {0: value}

    def lost(self, result: MethodResult) -> int:
        """How many of its searches, or of its seeds, have no finite score."""
        if self.scored and self.is_repeated and not result.is_control:
            return len(result.searches) - len(self.scores(result))
        return result.lost(self.measure) if self.scored else 0

    def _asked(self, metric: str) -> str:
        runs = [
            run
            for winner in self.winners
            for run in (winner.finished if self.scored else [winner.chosen])
            if run
        ]
        recorded = [*(self.test_keys if self.scored else ()), *(key for run in runs for key in run.metrics)]
        keys = [key for key in (f"test_{metric}", metric, f"val2_{metric}") if key in recorded]
        if not keys:
            able = {key for key in recorded if self.higher_is_better(key) is not None}
            raise UnknownName(f"metric of {self.name}", metric, able)
        if self.higher_is_better(keys[0]) is None:
            raise UsageError(
                f"{self.name} does not declare whether higher {metric} is better, so it ranks nothing"
            )
        return keys[0]

    def _add_controls(self, sweep: Results) -> None:
        winners = {FROZEN_PREFIX + winner.group: winner for winner in self.winners if winner.sweep is sweep}
        for group, runs in sweep.controls().items():
            if winner := winners.get(group):
                name, title = (f"{text}, v frozen" for text in (winner.name, winner.title))
                self.frozen[winner.name] = MethodResult(
                    sweep, group, winner.method, name, title, runs[0], runs
                )
            elif not runs[0].frozen_v and not self.control(group):
                title = _CONTROL_TITLES.get(group, group.replace("_", " "))
                self.controls.append(MethodResult(sweep, group, group, group, title, runs[0], runs))


def by_task(sweeps: Sequence[Results], methods: Sequence[str] | None = None) -> dict[str, list[Results]]:
    """The sweeps of each task on which any of `methods` ran, by a name that tells the tasks apart.

    `methods` may also name single groups. Sweeps of one task whose code or data differ are refused.
    """
    if not sweeps or (methods is not None and not methods):
        raise UsageError("--methods names no method" if sweeps else "there is no sweep to report on")
    if unknown := set(methods or ()) - _names(sweeps):
        raise UnknownName("method of this report", min(unknown), _names(sweeps))
    alike: dict[str, list[Results]] = {}
    for sweep in {sweep.folder: sweep for sweep in sweeps}.values():
        task = json.dumps([sweep.spec.task, sweep.spec.task_settings], sort_keys=True)
        for other in alike.setdefault(task, []):
            _check_comparable(other, sweep)
        alike[task].append(sweep)
    chosen = [kin for kin in alike.values() if methods is None or _names(kin) & {*methods}]
    return {_task_name(kin[0], [other[0] for other in chosen]): kin for kin in chosen}


def _check_comparable(first: Results, second: Results) -> None:
    found = first.spec.task_changes(second.spec)
    if first.spec.criterion != second.spec.criterion:
        was, now = (
            f"{spec.criterion.name} ({spec.criterion.direction})" for spec in (first.spec, second.spec)
        )
        found.append(f"the criterion was {was}, and is now {now}")
    if None not in (recipes := (first.spec.retraining, second.spec.retraining)) and recipes[0] != recipes[1]:
        found.append("θ was retrained by another recipe")
    if found:
        raise UsageError(
            f"{first.folder} and {second.folder} cannot be ranked together, since between the one and "
            "the other "
            f"{'; '.join(found)}. Report on each alone, or run all methods on one version of the task."
        )


def _task_name(sweep: Results, tasks: Sequence[Results]) -> str:
    """The task's name, with the settings in which it differs from its namesakes."""
    twins = [other.spec.task_settings for other in tasks if other.spec.task == sweep.spec.task]
    if len(twins) == 1:
        return sweep.spec.task
    own = sweep.spec.task_settings.items()
    label = ",".join(
        f"{key}={show(value)}" for key, value in own if any(twin.get(key) != value for twin in twins)
    )
    return f"{sweep.spec.task}[{label if 0 < len(label) <= _LONGEST_LABEL else _folder_names(tasks)[sweep]}]"


def _names(sweeps: Sequence[Results]) -> set[str]:
    groups = [(name, group.method) for sweep in sweeps for name, group in sweep.spec.groups.items()]
    return {name for pair in groups for name in pair}.union(*(sweep.spec.left_out for sweep in sweeps))


def _winners(sweep: Results) -> Iterator[MethodResult]:
    selected = sweep.winners()
    ahead = {} if sweep.complete else leaders(sweep.trials, sweep.spec.criterion)
    for name, group in sweep.spec.groups.items():
        title = (group.title or group.method) + name.removeprefix(group.method)
        chosen = selected[name] or ahead.get(name)
        provisional = chosen is not selected[name]
        yield MethodResult(sweep, name, group.method, name, title, chosen, sweep.finals(name), provisional)


def _tell_apart(winners: Sequence[MethodResult], sweeps: Sequence[Results]) -> None:
    names, folders = Counter(winner.name for winner in winners), _folder_names(sweeps)
    for winner in winners:
        if names[winner.name] > 1:
            winner.name, winner.title = (
                f"{text} ({folders[winner.sweep]})" for text in (winner.name, winner.title)
            )
    titles = Counter(winner.title for winner in winners)
    for winner in winners:
        winner.title = winner.name if titles[winner.title] > 1 else winner.title


def _folder_names(sweeps: Sequence[Results]) -> dict[Results, str]:
    """Each folder's name, with as many of its parents as tell it from the others."""
    depth = 1
    while len({sweep.folder.parts[-depth:] for sweep in sweeps}) < len({sweep.folder for sweep in sweeps}):
        depth += 1
    return {sweep: "/".join(sweep.folder.parts[-depth:]) for sweep in sweeps}
