"""Proposes a group's next round of configurations.

Each round's sampler is seeded by the round's number. So a resumed search proposes what an undisturbed one
would, though Optuna stores no sampler's random state.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.storages import InMemoryStorage

from bisweep.limits import MOST_CONFIGURATIONS
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.record.outline import Outline
from bisweep.orchestrator.record.trial import Run
from bisweep.orchestrator.search import designs
from bisweep.orchestrator.search.designs import Point
from bisweep.orchestrator.search.selection import ranked
from bisweep.orchestrator.search.study import GroupStudy, quiet_optuna
from bisweep.orchestrator.search.widening import Widening, widen
from bisweep.search_spaces import Axis, MethodSpace, Range
from bisweep.search_spaces.axes import is_varied

SamplerFactory = Callable[[int], BaseSampler]

#: TPE learns between rounds. The first has a third of the trials, and each later one a sixth.
FIRST_SHARE, LATER_SHARE, SMALLEST_ROUND = 1 / 3, 1 / 6, 4
#: So many trials of a round share their whole numbers and words, which lets them train as one pack.
#: A large round has larger blocks, rather than more of them.
BLOCK, LARGEST_BLOCK = 8, 32
#: A sampler may keep proposing its favourite from a small space; after this many repeats, draw at random.
REPEATS_ALLOWED = 20


def round_size(outline: Outline, group: str, number: int) -> int:
    trials = outline.groups[group].trials
    if outline.search != "tpe":
        return trials
    return outline.round_size or max(
        SMALLEST_ROUND, math.ceil(trials * (LATER_SHARE if number else FIRST_SHARE))
    )


def propose(
    plan: Plan, group: str, earlier: Sequence[Run], study: GroupStudy, factory: SamplerFactory | None = None
) -> list[Run]:
    """The next round, of configurations not among `earlier`; empty when the search is over."""
    outline, space = plan.outline, plan.spaces[group]
    number = max((run.round + 1 for run in earlier), default=0)
    wanted = min(outline.groups[group].trials - len(earlier), round_size(outline, group, number))
    if wanted <= 0 or outline.search == "tune":
        return []

    change = widen(space, earlier, outline) if outline.search == "tpe" else Widening(space.axes)
    space, batch = replace(space, axes=change.axes), _Round(plan, group, number, earlier, change.axes)
    if outline.search == "grid":
        for point in _grid(space, shuffled=bool(outline.trials)):
            if batch.add(point) and len(batch.runs) == wanted:
                break
        return batch.runs

    study.level(earlier, outline.groups[group].axes | dict(change.axes))
    study.optuna.sampler = factory(number) if factory else _sampler(outline, number)
    block = _block_size(wanted) if outline.confirm else 1
    # A user's sampler proposes everything.
    given = chain([] if factory else _designed(space, outline, earlier, change, number, wanted), repeat({}))
    for draw, fixed in enumerate(islice(given, 1000 + 100 * wanted)):
        repeats = draw - len(batch.runs)
        if repeats == REPEATS_ALLOWED and outline.search == "tpe":
            study.optuna.sampler = RandomSampler(seed=number)
        if not fixed and len(batch.runs) % block and repeats < REPEATS_ALLOWED:
            fixed = {name: batch.runs[-1].proposal[name] for name in designs.shared(space)}
        trial = study.ask(fixed)
        if batch.add(trial.params):
            study.adopt(trial, batch.runs[-1])
        if len(batch.runs) == wanted:
            break
    return batch.runs


def first_round(plan: Plan, group: str, factory: SamplerFactory | None = None) -> list[Run]:
    """What a new sweep would begin with. Nothing is stored."""
    with quiet_optuna():
        return propose(plan, group, [], GroupStudy(InMemoryStorage(), plan.outline, group), factory)


class _Round:
    def __init__(
        self, plan: Plan, group: str, number: int, earlier: Sequence[Run], axes: Mapping[str, Axis]
    ) -> None:
        self._space = plan.spaces[group]
        self._single = {name: axis.values[0] for name, axis in axes.items() if not is_varied(axis)}  # type: ignore[union-attr]
        ranges = {
            name: [axis.low, axis.high]
            for name, axis in axes.items()
            if isinstance(axis, Range) and axis.widen
        }
        edition = plan.outline.groups[group].edition
        self._run = partial(
            Run, "search", group, self._space.method, round=number, ranges=ranges, edition=edition
        )
        self._seen = {run.identity() for run in earlier}
        self.runs: list[Run] = []

    def add(self, point: Point) -> bool:
        """False for a configuration that has been tried, or that the method itself refuses."""
        proposal = self._single | dict(point)
        try:
            run = self._run(self._space.settings(proposal), proposal=proposal)
        except (ValueError, AssertionError):
            return False
        if run.identity() in self._seen:
            return False
        self._seen.add(run.identity())
        self.runs.append(run)
        return True


def _sampler(outline: Outline, number: int) -> BaseSampler:
    if outline.search == "random":
        return RandomSampler(seed=number)
    return TPESampler(seed=number, n_startup_trials=outline.round_size or SMALLEST_ROUND, constant_liar=True)


def _grid(space: MethodSpace, shuffled: bool) -> Iterator[Point]:
    generator = random.Random(0)
    if shuffled and space.size() > MOST_CONFIGURATIONS:  # too many to list
        columns: dict[str, Any] = dict(space.axes)
        while True:
            yield {name: generator.choice(axis.values) for name, axis in columns.items()}
    points = list(space.grid())
    if shuffled:
        generator.shuffle(points)
    yield from points


def _block_size(trials: int) -> int:
    return max(min(BLOCK, math.ceil(trials / 2)), min(LARGEST_BLOCK, math.ceil(trials / BLOCK)))


def _designed(
    space: MethodSpace, outline: Outline, earlier: Sequence[Run], change: Widening, number: int, wanted: int
) -> Sequence[Point]:
    """The points with which a round begins. The sampler proposes the rest."""
    if not outline.confirm:
        return change.probes[: wanted // 2]
    if change.region or outline.search == "random":
        return designs.space_filling(space, change.region or space.axes, wanted, _block_size(wanted), number)
    if not number:
        return designs.opening(space, wanted, _block_size(wanted))
    if not (finished := ranked(earlier, outline)):
        return []
    best = finished[0].proposal
    probes = [*change.probes, *(designs.upper_ends(space, best) if number == 1 and wanted >= BLOCK else ())]
    return [*probes[: wanted // 2], *designs.neighbours(space, best, wanted // 2, number)[len(probes) :]]
