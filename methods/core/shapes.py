"""Between one configuration's flat vector and the tensor, or dictionary of tensors, that a user wrote."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Variable = Tensor | Mapping[str, Tensor]
Shape = tuple[int, ...] | Mapping[str, tuple[int, ...]]


def shape_of(variable: Variable) -> Shape:
    if isinstance(variable, Tensor):
        return tuple(variable.shape)
    return {name: tuple(tensor.shape) for name, tensor in variable.items()}


def flatten(variable: Any, shape: Shape) -> Tensor:
    """A dictionary's tensors come in the order of `shape`."""
    if isinstance(shape, Mapping):
        return torch.cat([variable[name].reshape(-1) for name in shape])
    return variable.reshape(-1)


def unflatten(flat: Tensor, shape: Shape) -> Variable:
    if isinstance(shape, Mapping):
        parts = flat.split([math.prod(sizes) for sizes in shape.values()])
        pairs = zip(shape.items(), map(aligned, parts), strict=True)
        return {name: part.reshape(sizes) for (name, sizes), part in pairs}
    return aligned(flat).reshape(shape)


def aligned(part: Tensor) -> Tensor:
    """A part of a flat vector, copied if it starts where cuDNN would fault on it and spoil the GPU."""
    if part.is_cuda and part.storage_offset() * part.element_size() % 16:
        return part * 1  # unlike `clone`, it also copies the directions that second derivatives pass through
    return part
