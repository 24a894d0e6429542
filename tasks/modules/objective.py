"""f and g of a task made of modules, as they stand for one outer step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from bisweep.methods import Objective, Point
from bisweep.tasks.modules.batches import Request, requests
from bisweep.tasks.modules.feed import Feed
from bisweep.tasks.modules.graph import Chunk, Graph, Group, Loss
from bisweep.tasks.modules.rehearsal import Needs
from bisweep.tasks.modules.stacking import groups

Results = dict[str, Tensor]


@dataclass
class Step:
    """What the objectives of one outer step share."""

    seed: int
    number: int
    feed: Feed
    #: The pack's moving buffers. Every pass of the step starts from these.
    buffers: list[Tensor]
    #: The first pass of this loss at this θ is the one that moves the buffers.
    moves_at: tuple[Loss, Tensor] | None = None
    moved: list[Tensor] | None = None


class ModuleObjective(Objective):
    """The mean over `rows` rows: those `chosen`, or the whole split."""

    def __init__(self, step: Step, loss: Loss, rows: int, chosen: Tensor | None = None) -> None:
        self.step, self.loss, self.rows, self._chosen = step, loss, rows, chosen
        self.is_one_chunk = rows <= loss.task.chunk_rows
        #: What the method is expected to ask of each point in turn, here and on batches of this.
        self.forecast: Iterator[Needs] = iter(())

    def at(self, v: Tensor, theta: Tensor) -> Point:
        return ModulePoint(self, v, theta, next(self.forecast, Needs()))

    def batch(self, rows: Tensor) -> Objective:
        chosen = rows if self._chosen is None else self._chosen[rows]
        batch = ModuleObjective(self.step, self.loss, len(rows), chosen)
        batch.forecast = self.forecast
        return batch

    def chunks(self) -> Iterable[Chunk]:
        """A batch is read once and kept. A whole split may not fit in memory, and is read for each pass."""
        if self._chosen is not None or self.is_one_chunk:
            return self._kept
        batches = self.step.feed.each(self.loss.split, self._requests())
        return (Chunk(batch, len(request.rows), request.key) for request, batch in batches)

    @cached_property
    def _kept(self) -> list[Chunk]:
        return [Chunk(self.step.feed.one(each), len(each.rows), each.key) for each in self._requests()]

    def _requests(self) -> Iterator[Request]:
        rows = self.rows if self._chosen is None else self._chosen
        return requests(self.loss.split, rows, self.loss.task.chunk_rows, self.step.seed, self.step.number)


class ModulePoint(Point):
    """One chunk's graph is kept for the products to come. Several chunks are run again for each product."""

    def __init__(self, objective: ModuleObjective, v: Tensor, theta: Tensor, needs: Needs) -> None:
        self._objective, self._needs = objective, needs
        self._at = [v, theta, *objective.step.buffers]
        self._known: Results = {}
        self._products: tuple[Tensor | None, Results] = (None, {})
        self._expected = list(needs.products)
        self._graphs: list[tuple[Group, Graph]] = []

    @property
    def value(self) -> Tensor:
        return self._first_order("value").reshape(-1, 1)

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
            if name != "value" and not getattr(self._needs, name):
                self._needs = replace(self._needs, grad_v=True, grad_theta=True)
            keeps = self._objective.is_one_chunk and bool(self._expected)
            self._evaluate(self._needs if keeps else replace(self._needs, products=[]), keeps)
        return self._known[name]

    def _product(self, name: str, u: Tensor) -> Tensor:
        if self._products[0] is u and name in self._products[1]:
            return self._products[1][name]
        if self._expected and name in self._expected[0]:
            names = self._expected.pop(0)
            keep = bool(self._expected)
        else:
            names, keep, self._expected = {"hvp", "mixed"}, True, []
            if names not in self._needs.products:
                self._needs, self._graphs = replace(self._needs, products=[names]), []

        def products(group: Group, graph: Graph) -> Results:
            return graph.products(u[group], names, keep and self._objective.is_one_chunk)

        if self._graphs:
            found = _joined([(group, products(group, graph)) for group, graph in self._graphs])
        else:
            found = self._evaluate(self._needs, keep and self._objective.is_one_chunk, products)
        self._graphs = self._graphs if keep else []
        self._products = (u, found)
        return found[name]

    def _evaluate(
        self, needs: Needs, keep: bool, more: Callable[[Group, Graph], Results] | None = None
    ) -> Results:
        """One pass over the chunks. It adds to what is known, and returns the mean of `more`."""
        objective, step, loss = self._objective, self._objective.step, self._objective.loss
        total: Results = {}
        self._graphs = []
        for chunk in objective.chunks():
            parts, moved = [], []
            for group in groups(loss, chunk, self._at, needs):
                graph = Graph(loss, chunk, self._at, group, needs)
                parts.append(
                    (group, {"value": graph.value, **graph.gradients, **(more(group, graph) if more else {})})
                )
                moved.append((group, dict(enumerate(graph.moved))))
                self._graphs += [(group, graph)] if keep else []
            if step.moves_at and step.moves_at[0] is loss and step.moves_at[1] is self._at[1]:
                step.moves_at, step.moved = None, list(_joined(moved).values())
            for name, part in _joined(parts).items():
                part = part if objective.is_one_chunk else part * (chunk.rows / objective.rows)
                total[name] = total[name] + part if name in total else part
        products: Results = {name: total.pop(name) for name in ("hvp", "mixed") if name in total}
        self._known = total | self._known
        return products


def _joined(parts: list[tuple[Group, dict]]) -> dict:
    """The groups' tensors, each with a row for every configuration."""
    group, first = parts[0]
    if len(parts) == 1:
        return first if isinstance(group, slice) else {name: each[None] for name, each in first.items()}
    return {name: torch.stack([part[name] for _, part in parts]) for name in first}
