"""Between one configuration's flat vector and the tensor, dictionary or module that a user wrote."""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

Variable = Tensor | Mapping[str, Tensor] | nn.Module
Shape = tuple[int, ...] | Mapping[str, tuple[int, ...]]


class ModuleShape(dict[str, tuple[int, ...]]):
    """The shapes of a module's trainable parameters, by name, and a copy of the module to hold them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__({name: tuple(tensor.shape) for name, tensor in trainable(module).items()})
        self.module = _copied(module, {}, share_buffers=False)

    def holding(self, values: Mapping[str, Tensor]) -> nn.Module:
        """The module with these tensors as its parameters. All such modules share their buffers."""
        return _copied(self.module, values, share_buffers=True)

    def apart(self, values: Mapping[str, Tensor]) -> nn.Module:
        """An ordinary module with these values, and buffers of its own."""
        parameters = {name: nn.Parameter(x) for name, x in values.items()}
        return _copied(self.module, parameters, share_buffers=False)


def _copied(module: nn.Module, values: Mapping[str, Tensor], share_buffers: bool) -> nn.Module:
    # What the memo holds is not copied, but put in every place that refers to the original.
    memo: dict[int, Any] = {id(buffer): buffer for buffer in module.buffers() if share_buffers}
    for name, parameter in module.named_parameters():
        kept = nn.Parameter(parameter.detach(), parameter.requires_grad) if name not in values else None
        memo[id(parameter)] = values[name].to(parameter.dtype) if kept is None else kept
    return deepcopy(module, memo)


def trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def shape_of(variable: Variable) -> Shape:
    if isinstance(variable, nn.Module):
        return ModuleShape(variable)
    if isinstance(variable, Tensor):
        return tuple(variable.shape)
    return {name: tuple(tensor.shape) for name, tensor in variable.items()}


def flatten(variable: Any, shape: Shape) -> Tensor:
    """One vector of all the entries. A dictionary's or a module's tensors come in the order of `shape`."""
    if isinstance(shape, Mapping):
        tensors = dict(variable.named_parameters()) if isinstance(variable, nn.Module) else variable
        return torch.cat([tensors[name].reshape(-1) for name in shape])
    return variable.reshape(-1)


def pieces(flat: Tensor, shape: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """The tensors within a flat vector, by name."""
    parts = map(aligned, flat.split([math.prod(sizes) for sizes in shape.values()]))
    return {name: part.reshape(sizes) for (name, sizes), part in zip(shape.items(), parts, strict=True)}


def unflatten(flat: Tensor, shape: Shape) -> Variable:
    if isinstance(shape, ModuleShape):
        return shape.holding(pieces(flat, shape))
    return pieces(flat, shape) if isinstance(shape, Mapping) else aligned(flat).reshape(shape)


def aligned(part: Tensor) -> Tensor:
    """A part of a flat vector, copied if it starts where cuDNN would fault on it and spoil the GPU."""
    if part.is_cuda and part.storage_offset() * part.element_size() % 16:
        return part * 1  # unlike `clone`, it also copies the directions that second derivatives pass through
    return part
