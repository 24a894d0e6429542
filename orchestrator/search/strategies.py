"""The strategies of search. Each proposes one search's configurations, a round at a time.

A strategy keeps nothing between rounds: `propose` is given the search's earlier trials, and its randomness
follows from the search and the round. So a resumed search proposes what an undisturbed one would.
"""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any

from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from bisweep.limits import MOST_CONFIGURATIONS
from bisweep.orchestrator.model.run import Run, digest
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.search import designs
from bisweep.orchestrator.search.designs import Point
from bisweep.orchestrator.search.study import RunStudy
from bisweep.orchestrator.search.widening import Widening, widen
from bisweep.search_spaces.axes import Axis, Range, is_varied
from bisweep.search_spaces.method_space import MethodSpace

#: TPE learns between rounds. The first has a third of the trials, and each later one a sixth.
FIRST_SHARE, LATER_SHARE, SMALLEST_ROUND = 1 / 3, 1 / 6, 4
#: So many trials of a round share their whole numbers and words, which lets them train as one pack.
#: A large round has larger blocks, rather than more of them.
BLOCK, LARGEST_BLOCK = 8, 32
#: A sampler may keep proposing its favourite from a small space; after this many repeats, draw at random.
REPEATS_ALLOWED = 20


class Round:
    """Collects the new trials of one round."""

    def __init__(self, strategy: "Strategy", number: int, size: int, earlier: Sequence[Run]) -> None:
        self.number, self.size, self.earlier = number, size, earlier
        self.runs: list[Run] = []
        self._strategy = strategy
        self._seen = {run.identity() for run in earlier}

    @property
    def is_full(self) -> bool:
        return len(self.runs) == self.size

    def add(self, point: Point, axes: Mapping[str, Axis]) -> bool:
        """Add a trial at this point, unless it has been tried, or the method or the budget refuses it."""
        strategy, space = self._strategy, self._strategy.space
        proposal = {name: axis.values[0] for name, axis in axes.items() if not is_varied(axis)} | dict(point)  # type: ignore[union-attr]
        try:
            config = space.configuration(proposal)
        except (ValueError, AssertionError):
            return False
        if strategy.spec.auto and not strategy.plan.step_costs.affords(config):
            return False
        run = Run(
            "search",
            strategy.group,
            space.method,
            config.values(),
            seed=strategy.search,
            search=strategy.search,
            round=self.number,
            proposal=proposal,
            ranges={
                name: [axis.low, axis.high]
                for name, axis in axes.items()
                if isinstance(axis, Range) and axis.widen
            },
            edition=strategy.spec.groups[strategy.group].edition,
        )
        if run.identity() in self._seen:
            return False
        self._seen.add(run.identity())
        self.runs.append(run)
        return True


class Strategy(ABC):
    """Search number `search` of a group. It trains on the seed of that number."""

    def __init__(self, plan: Plan, group: str, search: int) -> None:
        self.plan, self.spec, self.space = plan, plan.spec, plan.spaces[group]
        self.group, self.search = group, search
        self.trials = plan.spec.groups[group].trials

    def propose(self, earlier: Sequence[Run]) -> list[Run]:
        """The next round, of configurations not among `earlier`; empty when the search is over."""
        number = max((run.round + 1 for run in earlier), default=0)
        batch = Round(self, number, min(self.trials - len(earlier), self.round_size(number)), earlier)
        if batch.size > 0:
            self.fill(batch)
        return batch.runs

    def round_size(self, number: int) -> int:
        return self.trials

    def seed(self, number: int) -> int:
        """The seed of a round. After the first search, no two methods share one."""
        return int(digest([self.search, self.space.method, number])[:7], 16) if self.search else number

    @abstractmethod
    def fill(self, batch: Round) -> None:
        """Add trials to the round until it is full, or none is left."""


class Given(Strategy):
    """The trials are those that the user's own Tune experiment ran."""

    def fill(self, batch: Round) -> None:
        """There are no more."""


class Grid(Strategy):
    """Every point in order; or with `--trials`, a fixed random choice of them."""

    def fill(self, batch: Round) -> None:
        for point in self._points():
            if batch.add(point, self.space.axes) and batch.is_full:
                return

    def _points(self) -> Iterator[Point]:
        generator = random.Random(self.seed(0))
        if self.spec.trials and self.space.size() > MOST_CONFIGURATIONS:  # too many to list
            axes: dict[str, Any] = dict(self.space.axes)
            while True:
                yield {name: generator.choice(axis.values) for name, axis in axes.items()}
        points = list(self.space.grid())
        if self.spec.trials:
            generator.shuffle(points)
        yield from points


class RandomSearch(Strategy):
    """One round, drawn at random. Subclasses place some points, and let a sampler draw the rest."""

    #: Whether a sampler that only repeats itself gives way to a random one.
    may_give_way = False

    def sampler(self, seed: int) -> BaseSampler:
        return RandomSampler(seed=seed)

    def widening(self, earlier: Sequence[Run]) -> Widening:
        return Widening(self.space.axes)

    def design(self, space: MethodSpace, change: Widening, batch: Round) -> Sequence[Point]:
        """The points with which a round begins."""
        return change.probes[: batch.size // 2]

    def block_size(self, trials: int) -> int:
        """How many trials in a row share their whole numbers and words."""
        return 1

    def fill(self, batch: Round) -> None:
        change, options, seed = self.widening(batch.earlier), self.plan.options, self.seed(batch.number)
        space, block = replace(self.space, axes=change.axes), self.block_size(batch.size)
        axes, last = self.spec.groups[self.group].axes | dict(change.axes), batch.number - 1
        study = RunStudy(self.group, self.spec.criterion, axes, batch.earlier, open_rounds=[last])
        study.optuna.sampler = (options.sampler or self.sampler)(seed)
        study.optuna.pruner = options.pruner or study.optuna.pruner
        study.tell([run for run in batch.earlier if run.round == last])

        # A user's sampler proposes everything.
        given = chain([] if options.sampler else self.design(space, change, batch), repeat({}))
        for draw, fixed in enumerate(islice(given, 1000 + 100 * batch.size)):
            repeats = draw - len(batch.runs)
            if repeats == REPEATS_ALLOWED and self.may_give_way:
                study.optuna.sampler = RandomSampler(seed=seed)
            if not fixed and len(batch.runs) % block and repeats < REPEATS_ALLOWED:
                fixed = {name: batch.runs[-1].proposal[name] for name in designs.shared(space)}
            trial = study.ask(fixed)
            if batch.add(trial.params, change.axes):
                study.adopt(trial, batch.runs[-1])
            if batch.is_full:
                break
        if options.sampler and batch.runs:
            study.save_attrs([*batch.earlier, *batch.runs])


class Tpe(RandomSearch):
    """Five rounds, between which Optuna's TPE learns and the ranges may widen."""

    may_give_way = True

    def round_size(self, number: int) -> int:
        share = LATER_SHARE if number else FIRST_SHARE
        return self.spec.round_size or max(SMALLEST_ROUND, math.ceil(self.trials * share))

    def sampler(self, seed: int) -> BaseSampler:
        return TPESampler(
            seed=seed, n_startup_trials=self.spec.round_size or SMALLEST_ROUND, constant_liar=True
        )

    def widening(self, earlier: Sequence[Run]) -> Widening:
        return widen(self.space, earlier, self.spec.criterion, self.plan.cost)


class SpaceFilling(RandomSearch):
    """`--search random` in the space `auto`: a Latin hypercube, in blocks that train as packs."""

    def block_size(self, trials: int) -> int:
        return max(min(BLOCK, math.ceil(trials / 2)), min(LARGEST_BLOCK, math.ceil(trials / BLOCK)))

    def design(self, space: MethodSpace, change: Widening, batch: Round) -> Sequence[Point]:
        return self.layout(space, batch).space_filling(change.region or space.axes)

    def layout(self, space: MethodSpace, batch: Round) -> designs.Layout:
        # Evening out a hypercube is slow, and only the first searches' are the same for all methods.
        return designs.Layout(
            space, batch.size, self.block_size(batch.size), self.seed(batch.number), not self.search
        )


class Auto(SpaceFilling, Tpe):
    """The space `auto`: the defaults and a hypercube, then rounds of the best's neighbours and of TPE."""

    def design(self, space: MethodSpace, change: Widening, batch: Round) -> Sequence[Point]:
        if change.region:
            return super().design(space, change, batch)
        layout = self.layout(space, batch)
        if not batch.number:
            return layout.opening()
        if not (finished := self.spec.criterion.ranked(batch.earlier)):
            return []
        best, half = finished[0].proposal, batch.size // 2
        probes = list(change.probes)
        if batch.number == 1 and batch.size >= BLOCK:
            probes += designs.upper_ends(space, best)
        return [*probes[:half], *designs.neighbours(space, best, half, layout.seed)[len(probes) :]]


_STRATEGIES: dict[str, type[Strategy]] = {"tune": Given, "grid": Grid, "random": RandomSearch, "tpe": Tpe}
_AUTO_STRATEGIES: dict[str, type[Strategy]] = {"random": SpaceFilling, "tpe": Auto}


def strategy_for(plan: Plan, group: str, search: int = 0) -> Strategy:
    return (_AUTO_STRATEGIES if plan.spec.auto else _STRATEGIES)[plan.spec.search](plan, group, search)
