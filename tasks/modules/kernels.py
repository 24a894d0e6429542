"""Stands plain arithmetic in for the fused kernels whose second derivative is missing or wrong."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


class Kernels:
    def __init__(self, modules: nn.Module, device: torch.device) -> None:
        layers = list(modules.modules())
        self._avoids_cudnn = device.type == "cuda" and any(isinstance(each, nn.RNNBase) for each in layers)
        self._plain = [(each, forward) for each in layers if (forward := _plain_forward(each))]
        for each in layers:
            if isinstance(each, nn.Embedding | nn.EmbeddingBag):
                each.sparse = False  # θ is one dense vector

    @contextmanager
    def chosen(self, curved: bool, stacked: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if curved or stacked:  # fused attention has no rule for vmap either
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self._avoids_cudnn:  # at any order, since it would move the weights out of θ to pack them
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            for layer, forward in self._plain if curved else ():
                layer.forward = forward
                stack.callback(delattr, layer, "forward")
            yield


def _plain_forward(layer: Any) -> Callable | None:
    if "forward" in vars(layer):  # someone has replaced it already
        return None
    if type(layer) is nn.Hardsigmoid:
        return lambda inputs: nn.functional.relu6(inputs + 3) / 6
    if type(layer).__name__ == "_WeightNorm":  # of `parametrizations.weight_norm`
        return partial(_weight_norm, layer.dim)
    return None


def _weight_norm(dim: int, length: Tensor, direction: Tensor) -> Tensor:
    """torch's own treats the norm as a constant in its second derivative, and says nothing."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))
