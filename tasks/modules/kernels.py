"""Stands plain arithmetic in for the fused kernels whose second derivative is missing or wrong."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bisweep import torch_private


def uncompiled() -> AbstractContextManager:
    """The context in which `torch.compile` does nothing."""
    # If the compiler is not loaded then nothing is compiled, and loading it takes seconds.
    return torch.compiler.set_stance("force_eager") if torch_private.is_compiler_loaded() else nullcontext()


class Kernels:
    """Chooses the kernels that some modules run."""

    def __init__(self, modules: nn.Module, device: torch.device) -> None:
        layers = list(modules.modules())
        self._avoids_cudnn = device.type == "cuda" and any(isinstance(layer, nn.RNNBase) for layer in layers)
        self._plain = [(layer, forward) for layer in layers if (forward := _plain_forward(layer))]
        for layer in layers:
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # θ is one dense vector

    @contextmanager
    def chosen(self, plain: bool) -> Iterator[None]:
        """Runs the plain kernels if `plain`: for a second derivative, or for `vmap`, which needs them too."""
        with ExitStack() as stack:
            if self._avoids_cudnn:  # at any order, since it would move the weights out of θ to pack them
                # Not by `cudnn.flags`, which raises an error once `fp32_precision` has been set.
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
            if plain:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(uncompiled())
                for layer, forward in self._plain:
                    layer.forward = forward
                    stack.callback(delattr, layer, "forward")
            yield


def _plain_forward(layer: Any) -> Callable | None:
    if "forward" in vars(layer):  # someone has replaced it already
        return None
    if type(layer) is nn.Hardsigmoid:
        return lambda inputs: nn.functional.relu6(inputs + 3) / 6
    if type(layer) is torch_private.WeightNorm:
        return partial(_weight_norm, layer.dim)
    return None


def _weight_norm(dim: int, length: Tensor, direction: Tensor) -> Tensor:
    """length · direction / ‖direction‖. torch's own holds the norm constant in its second derivative."""
    others = [axis for axis in range(direction.dim()) if dim == -1 or axis != dim % direction.dim()]
    norms = torch.linalg.vector_norm(direction, dim=others, keepdim=True) if others else direction.abs()
    return direction * (length / norms)
