"""One method's axes on one task, and the configurations that they span."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import islice, product
from typing import Any

from bisweep.limits import MOST_CONFIGURATIONS
from bisweep.methods import Settings, UsageError
from bisweep.search_spaces.axes import Axis, Choices, Multiple, Range, tidy
from bisweep.settings import Value

#: One value from each axis: the setting's own, or for a multiple its factor.
Proposal = Mapping[str, Any]


@dataclass(frozen=True)
class MethodSpace:
    """One `method`'s part of a search space: its `axes`, by the name of their setting."""

    method: str
    #: The method with the task's defaults, which the axes override.
    defaults: Settings
    axes: Mapping[str, Axis]

    def size(self) -> float:
        """The number of points; infinite with a range of floats."""
        return math.prod(float(self._length(name, axis)) for name, axis in self.axes.items())

    def grid(self) -> Iterator[Proposal]:
        """Every point; of a range, only the two ends."""
        columns = [
            (axis.low, axis.high) if isinstance(axis, Range) else axis.values for axis in self.axes.values()
        ]
        return (dict(zip(self.axes, point, strict=True)) for point in product(*columns))

    def corners(self) -> Iterator[Proposal]:
        """The points at which every number is at its least or its most."""
        ends = {
            name: axis if isinstance(axis, Range) else replace(axis, values=_extremes(axis.values))
            for name, axis in self.axes.items()
        }
        return replace(self, axes=ends).grid()

    def configuration(self, proposal: Proposal) -> Settings:
        """The method at one point, checked."""
        values: dict[str, Any] = {**self.defaults.values(), **proposal}
        for name, multiple in self._multiples():
            values[name] = tidy(proposal[name] * float(values[multiple.of]))
            if self.defaults.spec(name).kind is int and math.isfinite(values[name]):
                values[name] = math.ceil(values[name])
        return self.defaults.create(values)

    def split(self, names: Sequence[str]) -> dict[str, "MethodSpace"]:
        """A space for each combination of these settings' values, keyed like `bome[inner_steps=1]`."""
        parts: dict[tuple[str, ...], MethodSpace] = {(): self}
        for name in (name for name in names if name in self.defaults.specs()):
            parts = {
                (*labels, label): part
                for labels, space in parts.items()
                for label, part in space._split(name).items()
            }
        return {
            f"{self.method}[{','.join(labels)}]".removesuffix("[]"): part for labels, part in parts.items()
        }

    def _split(self, name: str) -> dict[str, "MethodSpace"]:
        axis = self.axes.get(name, Choices((getattr(self.defaults, name),)))
        if isinstance(axis, Range):
            raise UsageError(f"--by {name} needs a list of values, but {self.method} has a range")
        parts = {}
        for value in axis.values:
            single: Any = (value,)
            part = replace(self, axes={**self.axes, name: replace(axis, values=single)})
            label = show(value)
            if isinstance(axis, Multiple):
                points = islice(part.grid(), MOST_CONFIGURATIONS)
                reached = {getattr(part.configuration(point), name) for point in points}
                label = show(reached.pop()) if len(reached) == 1 else f"{label}*{axis.of}"
            parts[f"{name}={label}"] = part
        return parts

    def _multiples(self) -> list[tuple[str, Multiple]]:
        """The multiples, each after the one that it is a multiple of."""
        multiples = {name: axis for name, axis in self.axes.items() if isinstance(axis, Multiple)}
        sorter = TopologicalSorter({name: [axis.of] for name, axis in multiples.items()})
        try:
            order = list(sorter.static_order())
        except CycleError as error:
            raise UsageError(f"multiples form a circle: {' → '.join(error.args[1])}") from None
        return [(name, multiples[name]) for name in order if name in multiples]

    def _length(self, name: str, axis: Axis) -> float:
        if not isinstance(axis, Range):
            return len(axis.values)
        return axis.high - axis.low + 1 if self.defaults.spec(name).kind is int else math.inf


def _extremes(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys([min(values), max(values)]))


def show(value: Value) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def short(value: Value, digits: int = 4) -> str:
    """A setting's value, rounded for a label."""
    return show(float(f"{value:.{digits}g}")) if isinstance(value, float) else str(value)
