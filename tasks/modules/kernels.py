"""Stands plain arithmetic in for the fused kernels whose second derivative is missing or wrong."""

import sys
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
    def chosen(self, plain: bool) -> Iterator[None]:
        """`plain` is for a second derivative, and for `vmap`, which has no rule for these kernels either."""
        with ExitStack() as stack:
            if self._avoids_cudnn:  # at any order, since it would move the weights out of θ to pack them
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            if plain:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes seconds
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                for layer, forward in self._plain:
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
    others = [each for each in range(direction.dim()) if dim == -1 or each != dim % direction.dim()]
    norms = torch.linalg.vector_norm(direction, dim=others, keepdim=True) if others else direction.abs()
    return direction * (length / norms)
