"""The narrow ResNet-18 of Split CIFAR-100."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from bisweep.methods.core.shapes import aligned
from bisweep.tasks.continual.controller import Controller, activate
from bisweep.tasks.continual.network import Network
from bisweep.tasks.continual.rows import Rows

SIDE = 32
#: (activations, gain, bias) → normalised activations.
Normalise = Callable[[Tensor, Tensor, Tensor], Tensor]


class ResNet(Network):
    """CTN's ResNet: a max-pool after the stem, the last stage's output modulated, and a head for each task.

    Images and kernels are stored with their channels last, which CPUs and GPUs both convolve quicker.
    """

    def __init__(self, classes: int, width: int, tasks: int, embedding: int | None) -> None:
        controller = Controller(tasks, embedding, 1, 8 * width) if embedding else None
        super().__init__(SIDE * SIDE * 3, classes, controller)
        widths = [width, *(width * factor for factor in (1, 1, 2, 2, 4, 4, 8, 8))]
        self._blocks = list(pairwise(widths))
        self._kernels = [(width, 3, 3, 3)]
        for inputs, outputs in self._blocks:
            self._kernels += [(outputs, 3, 3, inputs), (outputs, 3, 3, outputs)]
            if outputs != inputs:
                self._kernels.append((outputs, 1, 1, inputs))
        self._heads = (tasks, classes, 8 * width)
        self._sizes = [size for shape in self._kernels for size in (math.prod(shape), shape[0], shape[0])]
        self._sizes += [math.prod(self._heads), tasks * classes]

    def initial_theta(self, generator: torch.Generator) -> Tensor:
        def uniform(size: int, fan_in: int) -> Tensor:  # PyTorch's default for convolutions and linear layers
            return torch.empty(size).uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)

        parts = []
        for shape in self._kernels:
            kernel = uniform(math.prod(shape), math.prod(shape[1:]))
            parts += [kernel, torch.ones(shape[0]), torch.zeros(shape[0])]
        parts += [uniform(self._sizes[-2], self._heads[2]), torch.zeros(self._sizes[-1])]
        return torch.cat(parts)[None]

    def logits(
        self, v: Tensor, theta: Tensor, inputs: Tensor, tasks: Tensor, statistics: Sequence[Tensor] = ()
    ) -> Tensor:
        remaining = iter(statistics)

        def normalise(h: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
            mean, variance = next(remaining) if statistics else (None, None)
            return functional.batch_norm(h, mean, variance, gain, bias, training=not statistics)

        return self._forward(v, theta, inputs, tasks, normalise)

    def statistics(self, v: Tensor, theta: Tensor, rows: Rows) -> list[Tensor]:
        measured = []

        def normalise(h: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
            measured.append(h.new_zeros(2, h.shape[1]))
            mean, variance = measured[-1]
            return functional.batch_norm(h, mean, variance, gain, bias, training=True, momentum=1.0)

        self._forward(v, theta, rows.inputs, rows.tasks, normalise)
        return measured

    def _forward(
        self, v: Tensor, theta: Tensor, inputs: Tensor, tasks: Tensor, normalise: Normalise
    ) -> Tensor:
        # One split, so that the backward pass assembles θ's gradient with one copy.
        *parts, head_weights, head_biases = map(aligned, theta.view(-1).split_with_sizes(self._sizes))
        layers = zip(self._kernels, parts[0::3], parts[1::3], parts[2::3], strict=True)

        def convolve(h: Tensor, stride: int = 1) -> Tensor:
            shape, kernel, gain, bias = next(layers)
            kernel = kernel.view(shape).permute(0, 3, 1, 2)
            return normalise(functional.conv2d(h, kernel, stride=stride, padding=shape[1] // 2), gain, bias)

        images = inputs.reshape(-1, SIDE, SIDE, 3).permute(0, 3, 1, 2)
        h = functional.max_pool2d(convolve(images), 3, stride=2, padding=1)
        for before, after in self._blocks:
            a = h.relu()
            stride = after // before
            h = convolve(convolve(a, stride).relu())
            # Sliced, since oneDNN's strided 1 × 1 convolution corrupts memory on AVX2 below 8 channels.
            h = h + (a if stride == 1 else convolve(a[..., ::2, ::2]))

        modulation = None
        if self.controller is not None:
            scale, shift = self.controller.modulation(v)[tasks][..., None, None].unbind(1)
            modulation = (scale, shift)
        pooled = activate(h, modulation).mean(dim=(2, 3))
        weights, biases = head_weights.view(self._heads)[tasks], head_biases.view(self._heads[:2])[tasks]
        return (weights * pooled[:, None]).sum(dim=2) + biases
