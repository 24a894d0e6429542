"""Any objective, with its points computed by replays."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

from torch import Tensor

from bisweep.methods import Objective, Point
from bisweep.methods.core.scattered import Scattered, is_scattered
from bisweep.tasks.call_trace import NamedPoint, Needs
from bisweep.tasks.tracing.recording import Results
from bisweep.tasks.tracing.replays import Replays

FIRST_ORDER, PRODUCTS = ("value", "grad_v", "grad_theta"), ("hvp", "mixed")


class ReplayedPoint(NamedPoint):
    """One replay gives all that `needs` expects of the first order, and one the products with each u.

    Nothing passes between replays, so each has a forward pass of its own.
    """

    _u: Tensor | None = None
    _vectors = 0
    _plain: Point | None = None

    def __init__(self, v: Tensor, theta: Tensor, needs: Needs) -> None:
        self.v, self.theta, self.needs = v, theta, needs
        self._known: Results = {}
        self._products: Results = {}

    @abstractmethod
    def replayed(self, names: tuple[str, ...], *u: Tensor) -> Results | None:
        """These quantities, or None if there is no replay for them."""

    @abstractmethod
    def plain(self) -> Point:
        """The same point, with no replay."""

    def _first_order(self, name: str) -> Tensor:
        if name not in self._known:
            names = tuple([other for other in FIRST_ORDER if getattr(self.needs, other)])
            self._known = self._computed(name, names if name in names else FIRST_ORDER) | self._known
        return self._known[name]

    def _product(self, name: str, u: Tensor) -> Tensor:
        if u is not self._u:
            self._u, self._products, self._vectors = u, {}, self._vectors + 1
        if name not in self._products:
            expected = self.needs.products[self._vectors - 1 : self._vectors]
            self._products |= self._computed(name, (name,) if expected == [{name}] else PRODUCTS, u)
        return self._products[name]

    def _computed(self, name: str, names: tuple[str, ...], *u: Tensor) -> Results:
        if self._plain is None:
            if results := self.replayed(names, *u):
                return results
            self._plain = self.plain()
        return {name: _read(self._plain, name, *u)}


@dataclass
class Source:
    """What an objective shares with its batches."""

    whole: Objective
    replays: Replays
    #: What the method is expected to ask of each point in turn.
    expected: Iterator[Needs] = field(default_factory=lambda: iter(()))
    #: The rows that a batch counts, by the sizes of the draws that made it. Some objectives ignore draws.
    rows: dict[tuple[int, ...], int] = field(default_factory=dict)

    def batch(self, draws: Sequence[Tensor]) -> Objective:
        return reduce(lambda objective, rows: objective.batch(rows), draws, self.whole)

    def oracle(self, names: tuple[str, ...], v: Tensor, theta: Tensor, *rest: Tensor) -> Results:
        """Compute these quantities plainly. `rest` is u, if products are named, and then the draws."""
        u, draws = (rest[0], rest[1:]) if names[0] in PRODUCTS else (None, rest)
        point, results = self.batch(draws).at(v, theta), Results()
        for name in names:
            tensor = _read(point, name, u)
            if is_scattered(tensor):
                results[f"{name}_columns"], tensor = tensor.columns, tensor.entries
            results[name] = tensor
        return results


class ReplayedObjective(Objective):
    def __init__(self, source: Source, draws: tuple[Tensor, ...] = ()) -> None:
        self.source, self.draws = source, draws
        if (sizes := tuple([rows.shape[0] for rows in draws])) not in source.rows:
            source.rows[sizes] = self.plain.rows
        self.rows = source.rows[sizes]

    @cached_property
    def plain(self) -> Objective:
        return self.source.batch(self.draws)

    def batch(self, rows: Tensor) -> Objective:
        return ReplayedObjective(self.source, (*self.draws, rows))

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return _Point(self, v, theta, next(self.source.expected, None) or Needs())


class _Point(ReplayedPoint):
    def __init__(self, objective: ReplayedObjective, v: Tensor, theta: Tensor, needs: Needs) -> None:
        super().__init__(v, theta, needs)
        self._objective = objective

    def replayed(self, names: tuple[str, ...], *u: Tensor) -> Results | None:
        source, draws, v = self._objective.source, self._objective.draws, self.v
        if not v.is_cpu:
            draws = tuple(rows.to(v.device, non_blocking=True) for rows in draws)
        results = source.replays.call(names, partial(source.oracle, names), (v, self.theta, *u, *draws))
        for name in ("grad_v", "mixed"):
            if results and (columns := results.pop(f"{name}_columns", None)) is not None:
                results[name] = Scattered(v.shape, columns, results[name])
        return results

    def plain(self) -> Point:
        point = self._objective.plain.at(self.v, self.theta)
        if self.needs.products:
            point.expect_products()
        return point


def _read(point: Point, name: str, u: Tensor | None = None) -> Tensor:
    return getattr(point, name) if u is None else getattr(point, name)(u)
