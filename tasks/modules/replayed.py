"""The points of a task made of modules, by replays: one for each chunk and each group of configurations."""

import pickle
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bisweep.methods import Point
from bisweep.tasks.call_trace import Needs
from bisweep.tasks.modules.batches import Request
from bisweep.tasks.modules.calls import key_of, map_tensors, seeded, tensors_of
from bisweep.tasks.modules.chunks import Average
from bisweep.tasks.modules.graph import Chunk, Graph, Loss
from bisweep.tasks.modules.objective import ModuleObjective, ModulePoint
from bisweep.tasks.tracing.objective import PRODUCTS, ReplayedPoint
from bisweep.tasks.tracing.recording import Results
from bisweep.tasks.tracing.replays import Replays

#: A pack is filled up to one of these sizes for Inductor, so that losing a member seldom compiles anew.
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


class ReplayedModulePoint(ReplayedPoint):
    def __init__(
        self, replays: Replays, objective: ModuleObjective, v: Tensor, theta: Tensor, needs: Needs
    ) -> None:
        super().__init__(v, theta, needs)
        self._replays, self._objective = replays, objective

    def plain(self) -> Point:
        return ModulePoint(self._objective, self.v, self.theta, self.needs)

    def replayed(self, names: tuple[str, ...], *u: Tensor) -> Results | None:
        objective, step, how = self._objective, self._objective.step, self._replays.how
        # Autograd keeps one graph for many products, which is as quick as a trace that is not compiled.
        if len(self.needs.products) > 1 and how.selective and not how.compiled and self.v.is_cpu:
            return None
        at, average = [self.v, self.theta, *step.buffers], Average()
        for chunk in objective.chunks():
            if len(groups := objective.passes.groups(chunk, at, self.needs)) == 1:
                results = self._pass(chunk, names, [*at, *u])
            else:
                results = _joined([self._pass(chunk, names, [x[g, None] for x in (*at, *u)]) for g in groups])
            if results is None:
                return None
            if step.buffers:
                moved = [results.pop(f"buffer{index}") for index in range(len(step.buffers))]
                if objective.loss is step.trained and step.moves_at is self.theta:
                    step.moves_at, step.moved = None, moved
            weight = results.pop("weight", chunk.rows)
            if chunk.rows == objective.rows:
                return results
            average.add({name: (part, weight) for name, part in results.items()})
        return average.result()

    def _pass(self, chunk: Chunk, names: tuple[str, ...], packs: list[Tensor]) -> Results | None:
        """Replays one chunk for one group of configurations. `packs` are v, θ, the buffers and any u."""
        loss, size = self._objective.loss, packs[0].shape[0]
        if is_padded := size not in COMPILED_SIZES and self._replays.how.compiled and packs[0].is_cpu:
            rows = torch.arange(next((n for n in COMPILED_SIZES if n > size), size)).clamp_(max=size - 1)
            packs = [tensor.index_select(0, rows) for tensor in packs]
        is_list = loss.reader.is_tensors(loss.split)
        results = self._replays.call(
            (names, chunk.trains, is_list or _outline(chunk.batch)),
            partial(_oracle, loss, chunk, names, len(packs)),
            [*packs, *(chunk.batch if is_list else tensors_of(chunk.batch))],
            lambda: seeded(key_of(chunk.key, False), self.theta.device),
        )
        return {name: x[:size] for name, x in results.items()} if results and is_padded else results


def _oracle(loss: Loss, chunk: Chunk, names: tuple[str, ...], packs: int, *inputs: Tensor) -> Results:
    at, tensors = list(inputs[:packs]), iter(inputs[packs:])
    u = at.pop() if names[0] in PRODUCTS else None
    chunk = Chunk(map_tensors(lambda _: next(tensors), chunk.batch), chunk.rows, chunk.key, chunk.trains)
    needs = Needs("grad_v" in names, "grad_theta" in names, [] if u is None else [set(names)])
    group = 0 if len(at[0]) == 1 else slice(None)
    graph = Graph(loss, chunk, at, group, needs)
    found = graph.gradients if u is None else graph.products(u[group], set(names), keep=False)
    found |= {"value": graph.value[..., None]} if "value" in names else {}
    found |= {"weight": graph.weight} if isinstance(graph.weight, Tensor) else {}
    found |= {f"buffer{index}": buffer for index, buffer in enumerate(graph.moved)}
    return {name: tensor[None] for name, tensor in found.items()} if group == 0 else found


def _joined(parts: list[Any]) -> Results | None:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if all(parts) else None
