"""Chooses between `vmap` over a pack's configurations and a loop over them."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bisweep.tasks.modules.graph import Chunk, Graph, Group, Loss
from bisweep.tasks.modules.rehearsal import Needs

#: `vmap` is not tried where the pack's activations would take more bytes than this.
MOST_ACTIVATIONS = 2**29
#: It must take at most this share of the loop's time, so that a near tie falls the same way each time.
MARGIN = 0.8


def groups(loss: Loss, chunk: Chunk, at: Sequence[Tensor], needs: Needs) -> Sequence[Group]:
    size = len(at[0])
    if size == 1:
        return [0]
    kind = (size, chunk.rows.bit_length(), bool(needs.products))
    if kind not in loss.vectorises:
        loss.vectorises[kind] = _vmap_wins(loss, chunk, at, bool(needs.products))
    return [slice(None)] if loss.vectorises[kind] else range(size)


def activation_bytes(loss: Loss, chunk: Chunk, at: Sequence[Tensor]) -> int:
    """What one configuration's forward pass keeps for its backward pass, the weights aside."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        Graph(loss, replace(chunk, features=(None, {})), at, 0, Needs(grad_v=True))
    for weights in (*at, *loss.networks.frozen()):
        if weights.layout == torch.strided:
            kept.pop(weights.untyped_storage().data_ptr(), None)
    return sum(kept.values())


def _vmap_wins(loss: Loss, chunk: Chunk, at: Sequence[Tensor], curved: bool) -> bool:
    """It must also give what the loop gives, dropout included. Then timing decides nothing but rounding."""
    size = len(at[0])
    if size * activation_bytes(loss, chunk, at) > MOST_ACTIVATIONS:
        return False
    # Rows that differ from each other and from the start, so that a mix-up would show.
    generator = torch.Generator().manual_seed(0)
    v, theta = (each.nan_to_num(0, 0, 0) for each in at[:2])
    u = torch.rand(theta.shape, generator=generator).to(theta)
    at = [v, theta + 0.01 * u, *at[2:]]
    needs = Needs(True, True, [{"hvp", "mixed"}] if curved else [])

    def timed(group: Group) -> tuple[float, list[Tensor]]:
        started = time.perf_counter()
        graph = Graph(loss, replace(chunk, features=(None, {})), at, group, needs)
        products = graph.products(u[group], needs.products[0], keep=False) if curved else {}
        found = [each.cpu() for each in (graph.value, *graph.gradients.values(), *products.values())]
        return time.perf_counter() - started, [*found, *(each.cpu() for each in graph.moved)]

    alone = [timed(row) for row in (0, size - 1, size // 2)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            together = [timed(slice(None)) for _ in range(2)]
    except Exception:  # a branch on a value, an operation with no batching rule, or no memory
        return False
    tolerance = 1e-3 if loss.task.precision == "float32" else 5e-2
    for row, (_, expected) in zip((0, size - 1), alone, strict=False):
        for stacked, one in zip(together[0][1], expected, strict=True):
            if not (stacked[row] - one).double().norm() <= tolerance * one.double().norm() + 1e-7:
                return False
    return min(seconds for seconds, _ in together) < MARGIN * size * min(seconds for seconds, _ in alone)
