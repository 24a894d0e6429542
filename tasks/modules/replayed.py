"""The passes of a task made of modules, by replays."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from bisweep.tasks.call_trace import Needs
from bisweep.tasks.modules.batches import Request
from bisweep.tasks.modules.calls import key_of, map_tensors, seeded, tensors_of
from bisweep.tasks.modules.graph import Chunk, Graph, Group, Loss
from bisweep.tasks.tracing.recording import Results
from bisweep.tasks.tracing.replays import Replays

#: A pack is filled up to one of these sizes for Inductor, so that losing a member compiles nothing new.
COMPILED_SIZES = (1, 4, 8, 16)


def why_not_replayed(loss: Loss, selective: bool) -> str | None:
    """What rules replays out before any is tried."""
    if selective and loss.task.overrides("features"):
        return "its features are shared between points, and each replay would compute them again"
    if not loss.reader.is_tensors(loss.split):
        pairs = loss.reader.spread(loss.split, 16).rows.split(2)
        batches = [loss.reader.read(Request(loss.split, rows, 0)) for rows in pairs if len(rows) == 2]
        layouts = {(_outline(batch), *(x.shape for x in tensors_of(batch))) for batch in batches}
        if len(layouts) > 1 or any(layout[0] is None for layout in layouts):
            return "its batches differ in their shapes, or in something that is no tensor"
    return None


def _outline(batch: Any) -> bytes | None:
    """All of a batch but its tensors."""
    try:
        return pickle.dumps(map_tensors(lambda tensor: None, batch))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None


class ReplayedGraph:
    """Stands in for a `Graph`. It keeps nothing between its replays, so each runs the forward pass."""

    def __init__(
        self, replays: Replays, loss: Loss, chunk: Chunk, at: Sequence[Tensor], group: Group, needs: Needs
    ) -> None:
        self._replays, self._loss, self._chunk, self._at = replays, loss, chunk, at
        self._group, self._needs, self._size = group, needs, at[0].shape[0]
        self._gradients = tuple([name for name in ("grad_v", "grad_theta") if getattr(needs, name)])
        is_tensors = loss.reader.is_tensors(loss.split)
        batch = chunk.batch if is_tensors else tensors_of(chunk.batch)
        self._name = (isinstance(group, slice), chunk.trains, is_tensors or _outline(chunk.batch))
        own = at if self._size == 1 else [self._filled(x) if self._name[0] else x[group, None] for x in at]
        self._inputs = [tensor.contiguous() for tensor in (*own, *batch)]
        self._known: Results = {}
        self._plain: Graph | None = None
        # A plain product makes its own forward pass, and would leave nothing for a replay to save.
        if needs.products and self._gradients:
            u = own[1] if self._name[0] else own[1][0]
            if replays.prepared(*self._call(tuple(sorted(needs.products[0])), u)) is None:
                self._go_plain()

    @property
    def value(self) -> Tensor:
        return self._first_order("value")

    @property
    def gradients(self) -> Results:
        return {name: self._first_order(name) for name in self._gradients}

    @property
    def weight(self) -> Tensor | int:
        self._first_order("value")
        return self._known.get("weight", self._chunk.rows)

    @property
    def moved(self) -> list[Tensor]:
        return [self._first_order(f"buffer{index}") for index in range(len(self._at) - 2)]

    def products(self, u: Tensor, names: set[str], keep: bool) -> Results:
        if not self._plain and self._replay(tuple(sorted(names)), self._filled(u) if self._name[0] else u):
            return {name: self._known[name] for name in names}
        return (self._plain or self._go_plain()).products(u, names, keep)

    def _first_order(self, name: str) -> Tensor:
        if name not in self._known and not self._replay(self._gradients):
            self._go_plain()
        return self._known[name]

    def _replay(self, names: tuple[str, ...], *u: Tensor) -> bool:
        results = self._replays.call(*self._call(names, *u))
        if results and self._name[0] and self._inputs[0].shape[0] > self._size:
            results = {name: tensor[: self._size] for name, tensor in results.items()}
        self._known |= results or {}
        return bool(results)

    def _call(self, names: tuple[str, ...], *u: Tensor) -> tuple[Any, ...]:
        inputs = [*self._inputs, *map(Tensor.contiguous, u)]
        return (self._name, names), partial(self._oracle, names), inputs, self._seeding

    def _seeding(self) -> Any:
        return seeded(key_of(self._chunk.key, False), self._at[1].device)

    def _oracle(self, names: tuple[str, ...], *inputs: Tensor) -> Results:
        at, rest = inputs[: len(self._at)], iter(inputs[len(self._at) :])
        batch = map_tensors(lambda tensor: next(rest), self._chunk.batch)
        chunk, u = replace(self._chunk, batch=batch, features=(None, {})), next(rest, None)
        needs = Needs("grad_v" in names, "grad_theta" in names, [] if u is None else [set(names)])
        graph = Graph(self._loss, chunk, at, self._group if self._name[0] else 0, needs)
        return _described(graph) | (graph.gradients if u is None else graph.products(u, set(names), False))

    def _go_plain(self) -> Graph:
        self._plain = Graph(self._loss, self._chunk, self._at, self._group, self._needs)
        self._known |= _described(self._plain) | self._plain.gradients
        return self._plain

    def _filled(self, tensor: Tensor) -> Tensor:
        return tensor if self._padding is None else tensor.index_select(0, self._padding)

    @cached_property
    def _padding(self) -> Tensor | None:
        size = next((size for size in COMPILED_SIZES if size >= self._size), self._size)
        if size == self._size or not (self._replays.how.compiled and self._at[0].is_cpu):
            return None
        return torch.arange(size).clamp(max=self._size - 1)


def _described(graph: Graph) -> Results:
    """What every pass gives, whatever derivatives it takes."""
    results = {"value": graph.value, **{f"buffer{index}": x for index, x in enumerate(graph.moved)}}
    return results | ({"weight": graph.weight} if isinstance(graph.weight, Tensor) else {})
