"""f and g of a task made of modules, as they stand for one outer step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from bisweep.methods import Objective, Point
from bisweep.tasks.call_trace import NamedPoint, Needs
from bisweep.tasks.modules.batches import Feed, Request, requests
from bisweep.tasks.modules.calls import key_of, seeded
from bisweep.tasks.modules.chunks import Average
from bisweep.tasks.modules.graph import Chunk, Graph, Group, Loss
from bisweep.tasks.modules.parameters import FlatModule
from bisweep.tasks.modules.passes import Passes

Results = dict[str, Tensor]


@dataclass
class Step:
    """What the objectives of one outer step share."""

    seed: int
    number: int
    feed: Feed
    #: The pack's moving buffers. Every pass of the step starts from these.
    buffers: list[Tensor]
    #: The loss on which θ is trained, if this is a step of training.
    trained: Loss | None = None
    #: The first pass of that loss at this θ is the one that moves the buffers.
    moves_at: Tensor | None = None
    moved: list[Tensor] | None = None
    #: For the losses that are replayed, what makes a point in place of `ModulePoint`.
    replayed: Mapping[Loss, Callable[..., Point]] = field(default_factory=dict)


class ModuleObjective(Objective):
    """The mean over `rows` rows: those `chosen`, or the whole split."""

    def __init__(self, step: Step, passes: Passes, rows: int, chosen: Tensor | None = None) -> None:
        self.step, self.passes, self.loss, self.rows, self._chosen = step, passes, passes.loss, rows, chosen
        #: Whether the rows are so few that a point may keep their graph.
        self.is_small = rows <= self.loss.task.chunk_rows
        #: What the method is expected to ask of each point in turn, here and on batches of this.
        self.expected: Iterator[Needs] = iter(())
        self._kept: list[Chunk] = []

    def at(self, v: Tensor, theta: Tensor) -> Point:
        make_point = self.step.replayed.get(self.loss, ModulePoint)
        point = make_point(self, v, theta, next(self.expected, None) or Needs())
        return _HookedPoint(point, self, v, theta) if self.loss.networks.has_hooks else point

    def batch(self, rows: Tensor) -> Objective:
        chosen = rows if self._chosen is None else self._chosen[rows]
        batch = ModuleObjective(self.step, self.passes, rows.shape[0], chosen)
        batch.expected = self.expected
        return batch

    def chunks(self) -> Iterable[Chunk]:
        """The rows in chunks. A whole split may not fit in memory, and is read anew for each pass."""
        if self._chosen is None and not self.is_small:
            return (self._chunk(*read) for read in self.step.feed.stream(self.loss.split, self._requests()))
        if not self._kept:
            self._kept = [self._chunk(request, self.step.feed.one(request)) for request in self._requests()]
        return self._kept

    def _chunk(self, request: Request, batch: object) -> Chunk:
        return Chunk(batch, request.rows.shape[0], request.key, trains=self.loss is self.step.trained)

    def _requests(self) -> Iterator[Request]:
        rows, step = self.rows if self._chosen is None else self._chosen, self.step
        return requests(self.loss.split, rows, self.passes.chunk_rows(self.rows), step.seed, step.number)


class ModulePoint(NamedPoint):
    """A point that keeps a small batch's graph for its products, and runs a large one again for each."""

    def __init__(self, objective: ModuleObjective, v: Tensor, theta: Tensor, needs: Needs) -> None:
        self._objective, self._needs = objective, needs
        self._at = [v, theta, *objective.step.buffers]
        self._known: Results = {}
        self._products: tuple[Tensor | None, Results] = (None, {})
        self._expected = list(needs.products)
        self._graphs: list[tuple[Group, Graph]] = []

    def _first_order(self, name: str) -> Tensor:
        if name not in self._known:
            if name != "value" and not getattr(self._needs, name):
                self._needs = replace(self._needs, grad_v=True, grad_theta=True)
            keeps = self._objective.is_small and bool(self._expected)
            self._evaluate(self._needs if keeps else replace(self._needs, products=[]), keeps)
        return self._known[name].reshape(-1, 1) if name == "value" else self._known[name]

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
            return graph.products(u[group], names, keep and self._objective.is_small)

        if self._graphs:
            found = _joined([(group, products(group, graph)) for group, graph in self._graphs])
        else:
            found = self._evaluate(self._needs, keep and self._objective.is_small, products)
        self._graphs = self._graphs if keep else []
        self._products = (u, found)
        return found[name]

    def _evaluate(
        self, needs: Needs, keep: bool, more: Callable[[Group, Graph], Results] | None = None
    ) -> Results:
        """One pass over the chunks. It adds to what is known, and returns the mean of `more`."""
        objective, step, loss = self._objective, self._objective.step, self._objective.loss
        average = Average()
        self._graphs = []
        for chunk in objective.chunks():
            parts, moved = [], []
            for group in objective.passes.groups(chunk, self._at, needs):
                graph = Graph(loss, chunk, self._at, group, needs)
                results = {"value": graph.value, **graph.gradients, **(more(group, graph) if more else {})}
                results |= {"weight": graph.weight} if isinstance(graph.weight, Tensor) else {}
                parts.append((group, results))
                moved.append((group, dict(enumerate(graph.moved))))
                self._graphs += [(group, graph)] if keep else []
            if loss is step.trained and step.moves_at is self._at[1]:
                step.moves_at, step.moved = None, list(_joined(moved).values())
            total = _joined(parts)
            weight = total.pop("weight", chunk.rows)
            if chunk.rows < objective.rows:
                average.add({name: (part, weight) for name, part in total.items()})
        total = average.result() or total
        products: Results = {name: total.pop(name) for name in ("hvp", "mixed") if name in total}
        self._known = total | self._known
        return products


class _HookedPoint(Point):
    """A point whose gradients have passed through the parameters' hooks, once for the whole batch.

    Its products pass through the hooks' derivative on both sides, so that a mask holds and H stays symmetric.
    """

    def __init__(self, point: Point, objective: ModuleObjective, v: Tensor, theta: Tensor) -> None:
        networks, step = objective.loss.networks, objective.step
        key = key_of(step.seed, step.number, objective.loss.member)
        self._point = point
        self._v = _Hooks(networks.v, v, lambda: point.grad_v, key)
        self._theta = _Hooks(networks.theta, theta, lambda: point.grad_theta, key)
        self._last: tuple[Tensor, Tensor] | None = None

    @property
    def value(self) -> Tensor:
        return self._point.value

    @cached_property
    def grad_v(self) -> Tensor:
        return self._v.applied(self._point.grad_v)

    @cached_property
    def grad_theta(self) -> Tensor:
        return self._theta.applied(self._point.grad_theta)

    def hvp(self, u: Tensor) -> Tensor:
        return self._theta.derivative(self._point.hvp(self._hooked(u)))

    def mixed(self, u: Tensor) -> Tensor:
        return self._v.derivative(self._point.mixed(self._hooked(u)))

    def _hooked(self, u: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not u:  # H u and J u share a pass if they get one tensor
            self._last = (u, self._theta.derivative(u))
        return self._last[1]


@dataclass
class _Hooks:
    """The gradient hooks of one module, at a pack's values of its parameters."""

    module: FlatModule
    values: Tensor
    gradient: Callable[[], Tensor]
    key: int

    def applied(self, gradient: Tensor) -> Tensor:
        if not self.module.hooked:
            return gradient
        return torch.stack([self._one(*config) for config in zip(self.values, gradient, strict=True)])

    def derivative(self, u: Tensor) -> Tensor:
        """`u` times the derivative of the hooks, taken at the point's gradient."""
        if not self.module.hooked:
            return u
        gradient, hooked = self._graph
        return torch.autograd.grad(hooked, gradient, u, retain_graph=True)[0]

    @cached_property
    def _graph(self) -> tuple[Tensor, Tensor]:
        gradient = self.gradient().detach().requires_grad_()
        with torch.enable_grad():
            return gradient, self.applied(gradient)

    def _one(self, values: Tensor, gradient: Tensor) -> Tensor:
        with seeded(self.key, values.device):
            return self.module.through_hooks(values, gradient)


def _joined(parts: list[tuple[Group, dict]]) -> dict:
    """The groups' tensors, each with a row for every configuration."""
    group, first = parts[0]
    if len(parts) == 1:
        return first if isinstance(group, slice) else {name: tensor[None] for name, tensor in first.items()}
    return {name: torch.stack([part[name] for _, part in parts]) for name in first}
