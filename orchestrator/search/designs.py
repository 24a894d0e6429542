"""The configurations that the space `auto` places itself, before and beside those of Optuna's sampler."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from bisweep.search_spaces.auto import is_step_size
from bisweep.search_spaces.axes import Axis, Range, is_varied
from bisweep.search_spaces.method_space import MethodSpace

Point = Mapping[str, Any]

#: A neighbour's floats move by a random amount between these, in decades; its whole numbers by the third.
SHORTEST_MOVE, LONGEST_MOVE, WHOLE_NUMBER_MOVE = 0.15, 1.0, 0.4
#: The chance that a neighbour draws a listed setting afresh.
REDRAWN = 0.15
SMALLEST_PACK = 4


def shared(space: MethodSpace) -> list[str]:
    """The searched settings on which the configurations of a pack must agree."""
    return [name for name in space.defaults.shared_values() if name in _varied(space.axes)]


@dataclass(frozen=True)
class Layout:
    """Spreads `count` points over a space. Those of one `block` share their whole numbers and words."""

    space: MethodSpace
    count: int
    block: int
    seed: int
    #: Whether a hypercube's points are rearranged to lie more evenly.
    evened: bool

    def space_filling(self, axes: Mapping[str, Axis]) -> list[Point]:
        """A Latin hypercube of the floats, and a smaller one, with a point for each block, of the rest."""

        def cube(names: list[str], points: int) -> list[dict[str, Any]]:
            return [
                {name: _value_at(axes[name], place) for name, place in zip(names, places, strict=True)}
                for places in _hypercube(len(names), points, self.seed, self.evened)
            ]

        floats = cube([name for name in _varied(axes) if name not in shared(self.space)], self.count)
        blocks = cube(shared(self.space), math.ceil(self.count / self.block))
        return [point | blocks[index // self.block] for index, point in enumerate(floats)]

    def opening(self) -> list[Point]:
        """The defaults, then points of which half fill the ranges and half their middles.

        Defaults are usually within a factor of 30, and an even spread over three step sizes would put only
        one trial in eight there.
        """
        space, half = self.space, replace(self, count=(self.count + 1) // 2, block=self.count)
        middles = {
            name: Range(axis.at(0.25), axis.at(0.75), log=True)
            if isinstance(axis, Range) and axis.widen
            else axis
            for name, axis in space.axes.items()
        }
        halves = [half.space_filling(middles), replace(half, seed=self.seed + 1).space_filling(space.axes)]
        defaults = {
            name: _nearest(space.axes[name], getattr(space.defaults, name)) for name in _varied(space.axes)
        }
        # The first block has the defaults' whole numbers.
        others = replace(self, count=math.ceil(self.count / self.block) - 1, block=1)
        blocks = [defaults, *others.space_filling(space.axes)]
        points: list[Point] = [defaults]
        for index in range(1, self.count):
            whole = {name: blocks[index // self.block][name] for name in shared(space)}
            points.append({**halves[index % 2][index // 2], **whole})
        return points


def upper_ends(space: MethodSpace, best: Point) -> list[Point]:
    """The best trial with each step size at its most. One that is far too small leaves no other sign."""
    return [{**best, name: axis.high} for name, axis in space.axes.items() if is_step_size(axis)]  # type: ignore[union-attr]


def neighbours(space: MethodSpace, best: Point, count: int, seed: int) -> list[Point]:
    """Random moves from the best trial. In the second half, its whole numbers have moved too.

    TPE's kernels are never narrower than about a tenth of a range. That is too coarse for a step size, whose
    best value often lies just below where it diverges.
    """
    generator = random.Random(seed)

    def moved(name: str, decades: float) -> Any:
        axis = space.axes[name]
        if not isinstance(axis, Range):
            return generator.choice(axis.values) if generator.random() < REDRAWN else best[name]
        move = decades * generator.gauss()
        return _nearest(
            axis, best[name] * 10**move if axis.log else best[name] + (axis.high - axis.low) * move / 3
        )

    floats = [name for name in _varied(space.axes) if name not in shared(space)]
    other = {name: moved(name, WHOLE_NUMBER_MOVE) for name in shared(space)}
    points: list[Point] = []
    for index in range(count):
        decades = SHORTEST_MOVE * (LONGEST_MOVE / SHORTEST_MOVE) ** generator.random()
        whole = other if index >= count / 2 >= SMALLEST_PACK else {}
        points.append({**best, **whole, **{name: moved(name, decades) for name in floats}})
    return points


@lru_cache(maxsize=64)  # evening one out takes up to a second, and methods ask for the same ones
def _hypercube(dimensions: int, points: int, seed: int, evened: bool) -> list[list[float]]:
    from scipy.stats import qmc  # slow to import

    even = "random-cd" if evened and dimensions > 1 and 2 < points <= 256 else None
    return qmc.LatinHypercube(dimensions, optimization=even, seed=seed).random(points).tolist()


def _varied(axes: Mapping[str, Axis]) -> list[str]:
    return [name for name, axis in axes.items() if is_varied(axis)]


def _value_at(axis: Axis, place: float) -> Any:
    if not isinstance(axis, Range):
        return axis.values[int(place * len(axis.values))]
    return _nearest(axis, axis.at(place))


def _nearest(axis: Axis, value: Any) -> Any:
    if not isinstance(axis, Range):
        return value if value in axis.values else axis.values[0]
    within = min(max(value, axis.low), axis.high)
    return round(within) if isinstance(axis.low, int) else float(within)
