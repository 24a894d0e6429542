"""Sweeps as the report sees them: one contest for each task, among its winners and controls."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count

from bisweep.errors import UnknownName, UsageError
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import FROZEN_PREFIX
from bisweep.orchestrator.report.contender import Contender
from bisweep.orchestrator.search.selection import leaders
from bisweep.search_spaces.method_space import show
from bisweep.tasks.display import COMMON_SCORES, bare

#: Of the settings that tell two contests on one task apart. Past it, their folders do.
_LONGEST_LABEL = 40


class Stems:
    """A different stem for each name, safe in a shell, in LaTeX and on a file system that ignores case."""

    def __init__(self, *taken: str) -> None:
        self._taken, self._stems = set(taken), dict[str, str]()

    def __call__(self, name: str) -> str:
        if name not in self._stems:
            plain = re.sub(r"[^a-z0-9_.]+", "-", name.lower())[:60].strip("-._") or "method"
            numbered = (f"{plain}-{number}" if number > 1 else plain for number in count(1))
            self._stems[name] = next(stem for stem in numbered if stem not in self._taken)
            self._taken.add(self._stems[name])
        return self._stems[name]


class Contest:
    """The methods of one or more sweeps of the same task, with the same settings and data."""

    def __init__(
        self, sweeps: Sequence[Results], methods: Sequence[str] | None = None, metric: str | None = None
    ) -> None:
        self.sweeps = sweeps
        self.outline, self.display = sweeps[0].outline, sweeps[0].outline.display
        self.name, self.criterion = self.outline.task, self.outline.criterion

        everyone = [winner for sweep in sweeps for winner in _winners(sweep)]
        self.winners = [
            each for each in everyone if methods is None or {each.method, each.group} & {*methods}
        ]
        _tell_apart(self.winners, sweeps)
        self.stem = Stems()
        #: Why each of these methods has no place in the ranking.
        self.left_out = {
            method: reason
            for sweep in sweeps
            for method, reason in sweep.outline.left_out.items()
            if (methods is None or method in methods) and all(each.method != method for each in everyone)
        }
        #: By their winner's name.
        self.frozen: dict[str, Contender] = {}
        self.controls: list[Contender] = []
        for sweep in sweeps:
            self._add_controls(sweep)

        #: Whether selection is over, and the winners have run on their seeds.
        opened = all(sweep.outline.seeds for sweep in sweeps) and any(each.runs for each in self.winners)
        self.scored = opened and not self.unfinished
        #: The key on which methods are ranked.
        self.measure = self._asked(metric) if metric else self._usual()

    @cached_property
    def unfinished(self) -> str:
        """A sentence that says how far the sweep has come; empty once it is over."""
        going = [sweep for sweep in self.sweeps if not sweep.complete]
        ended = sum(run.status != "unfinished" for sweep in going for run in sweep.trials)
        planned = sum(group.trials for sweep in going for group in sweep.outline.groups.values())
        later = [run.status != "unfinished" for sweep in going for run in sweep.runs if run.role != "search"]
        finals = f", and {sum(later)} of {len(later)} runs of winners and controls" if later else ""
        text = (
            f"This sweep is unfinished: {ended} of {planned} trials have ended{finals}. Figures may change."
        )
        return text if going else ""

    @cached_property
    def test_keys(self) -> list[str]:
        """The test scores that were recorded, in the order of their declaration."""
        runs = (run for each in (*self.winners, *self.controls) for run in each.finished)
        recorded = dict.fromkeys(name for run in runs for name in run.test)
        names = dict.fromkeys([*self.display.scores, *COMMON_SCORES, *recorded])
        return [f"test_{name}" for name in names if name in recorded]

    @property
    def test_titles(self) -> list[str]:
        return [self.display.title(key) for key in self.test_keys]

    @cached_property
    def by_criterion(self) -> list[Contender]:
        """The winners that exist, from the best at selection to the worst."""
        sign = -1 if self.outline.maximise else 1
        found = [each for each in self.winners if each.chosen]
        return sorted(found, key=lambda each: sign * (each.at_selection(self.criterion) or 0.0))

    @cached_property
    def curve_key(self) -> str:
        """The criterion; or its counterpart on test, where final runs are followed on test alone."""
        on_test = f"test_{bare(self.criterion)}"
        return on_test if any(each.records(on_test) for each in self.winners) else self.criterion

    def higher_is_better(self, key: str) -> bool | None:
        is_criterion = bare(key) == bare(self.criterion)
        return self.outline.maximise if is_criterion else self.display.score(key).higher_is_better

    def scores(self, contender: Contender) -> dict[int, float]:
        """What it is ranked on, by seed. Until it is scored there is one figure: that of selection."""
        if self.scored:
            return contender.by_seed(self.measure)
        value = contender.at_selection(self.measure)
        return {} if value is None else {0: value}

    def _usual(self) -> str:
        on_split = [key for key in self.test_keys if self.display.score(key).of_split]
        preferred = [f"test_{bare(self.criterion)}", *on_split] if self.scored else []
        able = (key for key in preferred if key in self.test_keys and self.higher_is_better(key) is not None)
        return next(able, self.criterion)

    def _asked(self, metric: str) -> str:
        runs = [
            run for each in self.winners for run in (each.finished if self.scored else [each.chosen]) if run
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
        winners = {FROZEN_PREFIX + each.group: each for each in self.winners if each.sweep is sweep}
        for group, runs in sweep.controls().items():
            if winner := winners.get(group):
                names = (f"{name}, v frozen" for name in (winner.name, winner.title))
                self.frozen[winner.name] = Contender(
                    sweep, group, winner.method, next(names), next(names), runs[0], runs
                )
            elif not runs[0].frozen_v and all(each.name != group for each in self.controls):
                self.controls.append(
                    Contender(sweep, group, group, group, group.replace("_", " "), runs[0], runs)
                )


def contests(
    sweeps: Sequence[Results], methods: Sequence[str] | None = None, metric: str | None = None
) -> list[Contest]:
    """One for each task on which any of `methods` ran. `methods` may also name single groups."""
    if not sweeps or (methods is not None and not methods):
        raise UsageError("--methods names no method" if sweeps else "there is no sweep to report on")
    by_task: dict[str, list[Results]] = {}
    for sweep in {sweep.folder: sweep for sweep in sweeps}.values():
        task = [sweep.outline.task, sweep.outline.task_settings, sweep.manifest.data_checksum]
        by_task.setdefault(json.dumps(task, sort_keys=True), []).append(sweep)
    for name in methods or ():
        if name not in (known := _names(sweeps)):
            raise UnknownName("method of this report", name, known)
    chosen = [kin for kin in by_task.values() if methods is None or _names(kin) & {*methods}]
    found = [Contest(kin, methods, metric) for kin in chosen]
    folders = _folder_names(sweeps)
    for each in found:
        twins = [other.outline.task_settings for other in found if other.outline.task == each.outline.task]
        own = each.outline.task_settings
        differing = [
            f"{key}={show(value)}" for key, value in own.items() if any(t.get(key) != value for t in twins)
        ]
        label = ", ".join(differing)
        if twins.count(own) > 1 or not 0 < len(label) <= _LONGEST_LABEL:
            label = folders[each.sweeps[0]]
        each.name += f" ({label})" * (len(twins) > 1)
    return found


def _names(sweeps: Sequence[Results]) -> set[str]:
    groups = [(name, group.method) for sweep in sweeps for name, group in sweep.outline.groups.items()]
    return {name for pair in groups for name in pair}.union(*(sweep.outline.left_out for sweep in sweeps))


def _winners(sweep: Results) -> Iterator[Contender]:
    outline, selected = sweep.outline, sweep.winners()
    ahead = {} if sweep.complete else leaders(sweep.trials, outline.criterion, outline.maximise)
    for name, group in outline.groups.items():
        title = (group.title or group.method) + name.removeprefix(group.method)
        chosen = selected[name] or ahead.get(name)
        provisional = chosen is not selected[name]
        yield Contender(sweep, name, group.method, name, title, chosen, sweep.finals(name), provisional)


def _tell_apart(winners: Sequence[Contender], sweeps: Sequence[Results]) -> None:
    names, folders = Counter(each.name for each in winners), _folder_names(sweeps)
    for each in winners:
        if names[each.name] > 1:
            each.name, each.title = (f"{text} ({folders[each.sweep]})" for text in (each.name, each.title))
    titles = Counter(each.title for each in winners)
    for each in winners:
        each.title = each.name if titles[each.title] > 1 else each.title


def _folder_names(sweeps: Sequence[Results]) -> dict[Results, str]:
    """Each folder's name, with as many of its parents as tell it from the others."""
    depth = 1
    while len({sweep.folder.parts[-depth:] for sweep in sweeps}) < len({sweep.folder for sweep in sweeps}):
        depth += 1
    return {sweep: "/".join(sweep.folder.parts[-depth:]) for sweep in sweeps}
