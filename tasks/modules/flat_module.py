"""A `torch.nn.Module` as a function of one flat vector."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bisweep.errors import UsageError


class Slots:
    """Every place where modules hold these tensors, under whatever names.

    `torch.func.functional_call` would not do. It lasts for the forward pass alone, while activation
    checkpointing runs the module again in the backward pass.
    """

    def __init__(self, roots: Sequence[nn.Module], tensors: Sequence[Tensor]) -> None:
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.tensors = list(tensors)
        self._places: list[tuple[Any, str, int]] = [
            (held, name, indices[id(tensor)])
            for module in nn.ModuleList(roots).modules()
            for held in (module._parameters, module._buffers)
            for name, tensor in held.items()
            if id(tensor) in indices
        ]

    def read(self) -> list[Tensor]:
        found = {index: held[name] for held, name, index in self._places}
        return [found[index] for index in range(len(found))]

    @contextmanager
    def filled(self, values: Sequence[Tensor]) -> Iterator[None]:
        before = [held[name] for held, name, _ in self._places]
        for held, name, index in self._places:
            held[name] = values[index]
        try:
            yield
        finally:
            for (held, name, _), tensor in zip(self._places, before, strict=True):
                held[name] = tensor


class FlatModule:
    """The vector is the parameters that require a gradient; the rest stay in the module."""

    def __init__(self, module: nn.Module, label: str) -> None:
        self.module = module
        self.trainable = {name: each for name, each in module.named_parameters() if each.requires_grad}
        if not self.trainable:
            raise UsageError(f"{label} has no parameter that requires a gradient")
        for name, each in self.trainable.items():
            if nn.parameter.is_lazy(each):
                raise UsageError(f"{name!r} of {label} is lazy: call the module once before returning it")
            if not each.is_floating_point():
                raise UsageError(f"{name!r} of {label} is {each.dtype}, and must be a real number")
        self.sizes = [each.numel() for each in self.trainable.values()]
        self.slots = Slots([module], list(self.trainable.values()))

    def start(self) -> Tensor:
        return torch.cat([each.detach().reshape(-1) for each in self.trainable.values()])

    def padding(self) -> Tensor:
        """Marks an embedding's `padding_idx` row, which torch holds constant by giving it no gradient."""
        marks = torch.zeros(sum(self.sizes), dtype=torch.bool)
        by_id = dict(zip(map(id, self.trainable.values()), self.parameters(marks).values(), strict=True))
        for layer in self.module.modules():
            if (
                isinstance(layer, nn.Embedding)
                and layer.padding_idx is not None
                and id(layer.weight) in by_id
            ):
                by_id[id(layer.weight)][layer.padding_idx] = True
        return marks

    def parameters(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat`, by name."""
        pieces = zip(self.trainable.items(), flat.split(self.sizes), strict=True)
        return {name: piece.view(like.shape) for (name, like), piece in pieces}
