"""Finds an absolute value or a 1-norm of θ itself in g, whose kink autograd's derivatives pass over."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from bisweep.torch_private import norm_order, saved_input

#: Autograd's nodes for the operations that only move, copy, add or scale entries.
_ENTRYWISE = (
    *("View", "UnsafeView", "Reshape", "Alias", "Clone", "ToCopy", "Squeeze", "Unsqueeze", "Expand"),
    *("Select", "Slice", "Split", "Unbind", "Index", "Gather", "Cat", "Stack", "TBackward", "Transpose"),
    *("Permute", "Mul", "Div", "Neg", "Add", "Sub", "torch::autograd::AccumulateGrad"),
)


def absolute_values(value: Tensor) -> list[Any]:
    """The nodes of `value`'s graph that take an absolute value or a 1-norm, of whatever."""
    nodes = graph_nodes(value.grad_fn)
    return [node for node in nodes if node.name() == "AbsBackward0" or norm_order(node) == 1]


def has_kink(g: Callable[[Tensor, Tensor], Tensor], v: Tensor, theta: Tensor) -> bool:
    """Whether g grows as |θ_j| around θ = 0, for some j. It does not through |θ_j|², a residual or a ReLU."""
    zero = torch.zeros_like(theta, requires_grad=True)
    with suppress(Exception), torch.enable_grad():  # g need not be defined at 0
        value = g(v.detach() + 0.01, zero).sum()  # nudged, since the penalty's weight may start at 0
        for node in absolute_values(value):
            below = graph_nodes(node) - {node}
            is_of_theta = any(getattr(other, "variable", None) is zero for other in below)
            if is_of_theta and all(map(_is_entrywise, below)) and not saved_input(node).any():
                (slope,) = torch.autograd.grad(value, [GradientEdge(node, 0)], retain_graph=True)
                if slope.any():
                    return True
    return False


def graph_nodes(last: Any) -> set[Any]:
    """A node of autograd's graph, and all that it was computed from."""
    found, waiting = set(), [last]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found


def _is_entrywise(node: Any) -> bool:
    return node.name().startswith(_ENTRYWISE) and not node.name().startswith(("Addm", "Addb"))
