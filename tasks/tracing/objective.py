"""Any objective, with its points computed by replays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

from torch import Tensor

from bisweep.methods import Objective, Point
from bisweep.methods.core.autograd import AutogradObjective
from bisweep.methods.core.scattered import Scattered, is_scattered
from bisweep.tasks.call_trace import Needs
from bisweep.tasks.tracing.recording import Results
from bisweep.tasks.tracing.replays import Replays

FIRST_ORDER, PRODUCTS = ("value", "grad_v", "grad_theta"), ("hvp", "mixed")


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
        """`rest` is u, if products are named, and then the draws."""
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
        return ReplayedObjective(self.source, (*self.draws, rows.contiguous()))

    def at(self, v: Tensor, theta: Tensor) -> Point:
        source, needs = self.source, next(self.source.expected, None)
        # On all rows, a closed form shares work between its points, which replays would each repeat.
        if not self.draws and source.replays.how.selective and not isinstance(self.plain, AutogradObjective):
            return self.plain.at(v, theta)
        return _ReplayedPoint(self, v, theta, needs or Needs())


class _ReplayedPoint(Point):
    """One replay gives all that is expected of the first order, and one the products with each u."""

    def __init__(self, objective: ReplayedObjective, v: Tensor, theta: Tensor, needs: Needs) -> None:
        self._objective, self._v, self._theta, self._needs = objective, v, theta, needs
        self._known: Results = {}
        self._u: Tensor | None = None
        self._products, self._vectors = Results(), 0
        self._plain: Point | None = None

    @property
    def value(self) -> Tensor:
        return self._first_order("value")

    @property
    def grad_v(self) -> Tensor:
        return self._first_order("grad_v")

    @property
    def grad_theta(self) -> Tensor:
        return self._first_order("grad_theta")

    def hvp(self, u: Tensor) -> Tensor:
        return self._product("hvp", u)

    def mixed(self, u: Tensor) -> Tensor:
        return self._product("mixed", u)

    def _first_order(self, name: str) -> Tensor:
        if name not in self._known:
            names = tuple([other for other in FIRST_ORDER if getattr(self._needs, other)])
            self._known = self._computed(name, names if name in names else FIRST_ORDER) | self._known
        return self._known[name]

    def _product(self, name: str, u: Tensor) -> Tensor:
        if u is not self._u:
            self._u, self._products, self._vectors = u, {}, self._vectors + 1
        if name not in self._products:
            expected = self._needs.products[self._vectors - 1 : self._vectors]
            self._products |= self._computed(name, (name,) if expected == [{name}] else PRODUCTS, u)
        return self._products[name]

    def _computed(self, name: str, names: tuple[str, ...], *u: Tensor) -> Results:
        objective, v = self._objective, self._v
        if self._plain is None:
            inputs = [v.contiguous(), self._theta.contiguous(), *map(Tensor.contiguous, u), *objective.draws]
            if not v.is_cpu:
                inputs = [tensor.to(v.device, non_blocking=True) for tensor in inputs]
            source = objective.source
            if results := source.replays.call(names, partial(source.oracle, names), inputs):
                for sparse in ("grad_v", "mixed"):
                    if (columns := results.pop(f"{sparse}_columns", None)) is not None:
                        results[sparse] = Scattered(v.shape, columns, results[sparse])
                return results
            self._plain = objective.plain.at(v, self._theta)
        return {name: _read(self._plain, name, *u)}


def _read(point: Point, name: str, u: Tensor | None = None) -> Tensor:
    return getattr(point, name) if u is None else getattr(point, name)(u)
