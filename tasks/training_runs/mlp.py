"""Small networks as flat vectors, so that a whole pack of them runs as one batched product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Generator, Tensor


@dataclass(frozen=True)
class Mlp:
    widths: Sequence[int]
    activation: Callable[[Tensor], Tensor]

    def start(self, generator: Generator) -> Tensor:
        """Weights and biases, uniform as in `torch.nn.Linear`."""
        layers = (
            (2 * torch.rand((m + 1) * n, generator=generator) - 1) / m**0.5 for m, n in pairwise(self.widths)
        )
        return torch.cat([*layers])

    def __call__(self, theta: Tensor, x: Tensor) -> Tensor:
        """The outputs of the networks `[..., parameters]` for the inputs `[..., rows, width]`."""
        layers = theta.split([(m + 1) * n for m, n in pairwise(self.widths)], dim=-1)
        for index, (layer, width) in enumerate(zip(layers, self.widths, strict=False)):
            weight, bias = layer.unflatten(-1, (width + 1, -1)).split(width, dim=-2)
            x = (self.activation(x) if index else x) @ weight + bias
        return x
