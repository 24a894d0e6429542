"""A sweep as the report sees it: one entry for each winner and each control."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import FROZEN_PREFIX, CurvePoint, Run
from bisweep.orchestrator.search.selection import leaders

#: Scores that are fractions, and are shown in per cent.
_FRACTIONS = {"accuracy", "acc", "nbt", "ft"}
_HIGHER_IS_BETTER = {
    "accuracy": True,
    "acc": True,
    "ft": True,
    "loss": False,
    "distance": False,
    "nbt": False,
}


@dataclass
class Entry:
    name: str
    method: str
    #: The search's choice, or a control's run on the first seed. None if there is no candidate.
    chosen: Run | None
    #: The runs after selection, by seed, however they ended.
    runs: list[Run]
    #: Of those that finished; failing any, of the search's choice.
    curves: list[list[CurvePoint]]
    #: The best so far of a search that has not ended.
    provisional: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} (provisional)" if self.provisional else self.name

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    def scores(self, name: str) -> dict[int, float]:
        """A test score by seed, in the unit that is shown."""
        found = {run.seed: run.test.get(name) for run in self.finished}
        return {seed: value * scale(name) for seed, value in found.items() if value is not None}

    def last(self, metric: str) -> list[float]:
        """Each finished run's last value, in the unit that is shown."""
        values = (run.metrics.get(metric) for run in self.finished)
        return [value * scale(metric) for value in values if value is not None]

    def records(self, metric: str) -> bool:
        return bool(self.curves) and metric in self.curves[0][-1][1]


class Findings:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.plan = results.plan
        self.criterion: str = self.plan["criterion"]
        self.is_stream = self.plan["budget"] is None

        selected = results.winners()
        ahead = {} if results.complete else leaders(results.trials, self.criterion, self.plan["maximise"])
        self.winners: list[Entry] = []
        for name, group in self.plan["groups"].items():
            entry = self._entry(
                name, group["method"], selected[name] or ahead.get(name), results.finals(name)
            )
            entry.provisional = entry.chosen is not None and selected[name] is None
            self.winners.append(entry)

        #: By their winner's name.
        self.frozen: dict[str, Entry] = {}
        self.controls: list[Entry] = []
        for name, runs in results.controls().items():
            if runs[0].frozen_v:
                winner = name.removeprefix(FROZEN_PREFIX)
                self.frozen[winner] = self._entry(f"{winner}, v frozen", runs[0].method, runs[0], runs)
            else:
                self.controls.append(self._entry(name, name, runs[0], runs))
        self.stems = _file_stems([*self.plan["groups"], *(entry.method for entry in self.winners)])

    @property
    def unfinished(self) -> str:
        """A sentence that says how far the sweep has come; empty once it is over."""
        if self.results.complete:
            return ""
        ended = sum(run.status != "unfinished" for run in self.results.trials)
        planned = sum(group["trials"] for group in self.plan["groups"].values())
        later = [run.status != "unfinished" for run in self.results.runs if run.role != "search"]
        finals = f", and {sum(later)} of {len(later)} runs of winners and controls" if later else ""
        return (
            f"This sweep is unfinished: {ended} of {planned} trials have ended{finals}. Figures may change."
        )

    @cached_property
    def score_names(self) -> list[str]:
        """The test scores, accuracy first."""
        entries = (*self.winners, *self.controls)
        names = dict.fromkeys(name for entry in entries for run in entry.finished for name in run.test)
        return sorted(names, key=lambda name: name not in _FRACTIONS)

    @cached_property
    def ranked(self) -> list[Entry]:
        """The winners that exist, from the best on the search's criterion to the worst."""
        sign = -1 if self.plan["maximise"] else 1
        values = [(self.value(entry.chosen), entry) for entry in self.winners if entry.chosen]
        return [entry for _, entry in sorted(values, key=lambda pair: sign * (pair[0] or 0.0))]

    def best_of_each_method(self) -> list[Entry]:
        """A method with no winner at all is stood for by its first entry."""
        best = {entry.method: entry.name for entry in reversed([*self.ranked, *self.winners])}
        return [entry for entry in self.winners if best.get(entry.method) == entry.name]

    def trials(self, group: str) -> list[Run]:
        return [run for run in self.results.trials if run.group == group]

    def value(self, run: Run) -> float | None:
        """The criterion at the run's last step, in the unit that is shown."""
        value = run.metrics.get(self.criterion)
        return None if value is None else value * scale(self.criterion)

    def final_value(self, run: Run) -> float | None:
        """None for a run that stopped early: its last value is not the one that it would have ended on."""
        return self.value(run) if run.status == "finished" else None

    def higher_is_better(self, score: str) -> bool | None:
        """None for a score of a user's task whose direction is not known."""
        return self.plan["maximise"] if score == _bare(self.criterion) else _HIGHER_IS_BETTER.get(score)

    def _entry(self, name: str, method: str, chosen: Run | None, runs: list[Run]) -> Entry:
        drawn = [run for run in runs if run.status == "finished"]
        if not drawn and chosen and chosen.role == "search":
            drawn = [chosen]
        return Entry(name, method, chosen, runs, [curve for curve in self.results.curves(drawn) if curve])


def scale(metric: str) -> int:
    return 100 if _bare(metric) in _FRACTIONS else 1


def title(metric: str) -> str:
    """For an axis or a column: `val2_accuracy` is "validation 2 accuracy (%)"."""
    bare = _bare(metric)
    split = {"val2_": "validation 2 ", "test_": "test "}.get(metric.removesuffix(bare), "")
    name = bare.upper() if bare in ("acc", "nbt", "ft") else bare
    return split + name + (" (%)" if bare in _FRACTIONS else "")


def _bare(metric: str) -> str:
    return re.sub(r"^(val2|test)_", "", metric)


def _file_stems(names: Iterable[str]) -> dict[str, str]:
    """A different stem for each name, safe in a shell, in LaTeX and on a file system that ignores case."""
    stems: dict[str, str] = {}
    for name in dict.fromkeys(names):
        stem = plain = re.sub(r"[^a-z0-9_.]+", "-", name.lower())[:60].strip("-._") or "method"
        number = 1
        while stem in stems.values():
            number += 1
            stem = f"{plain}-{number}"
        stems[name] = stem
    return stems
