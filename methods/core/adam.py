"""Adam on packs, with the betas and epsilon of `torch.optim.Adam`, and its reverse step."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bisweep.methods.core.rowwise import PerRow, ratio_or_zero, sub_scaled

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class Moments(NamedTuple):
    """Adam's memory of one variable."""

    mean: Tensor
    square: Tensor
    #: `[P, 1]`: the steps taken. Whole numbers, which a half-precision float could not count.
    steps: Tensor

    @staticmethod
    def read(memory: Mapping[str, Tensor], name: str, like: Tensor) -> "Moments":
        """From a state's memory; zero before the variable's first step."""
        if f"{name}_adam_steps" in memory:
            return Moments(*(memory[f"{name}_adam_{part}"] for part in Moments._fields))
        zero = torch.zeros_like(like)
        return Moments(zero, zero, like.new_zeros(len(like), 1, dtype=torch.int64))

    def named(self, name: str) -> dict[str, Tensor]:
        return {f"{name}_adam_{part}": tensor for part, tensor in self._asdict().items()}

    def after(self, gradient: Tensor) -> "Moments":
        square = torch.addcmul(BETA2 * self.square, gradient, gradient, value=1 - BETA2)
        return Moments(self.mean.lerp(gradient, 1 - BETA1), square, self.steps + 1)

    def move(self, x: Tensor, rate: PerRow) -> Tensor:
        """x − rate · m̂ / (√ŝ + ε), where the hats correct for the moments' start at zero."""
        return sub_scaled(x, rate / self._weight(BETA1), self.mean / self._root().add_(EPSILON))

    def reverse(
        self, gradient: Tensor, rate: PerRow, adjoint: Tensor, later: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Back through the step that took `gradient` and left these moments.

        From the adjoints of the moved variable and of the two moments, gives those of the gradient and of the
        moments before the step.
        """
        root = self._root()
        direct = -rate / self._weight(BETA1) * adjoint / (root + EPSILON)
        # √s has no derivative at 0. But s is 0 only while every gradient is, and then so is the mean.
        through_root = direct * ratio_or_zero(self.mean / (root + EPSILON), 2 * self._weight(BETA2) * root)
        mean, square = later[0] + direct, later[1] - through_root
        return (1 - BETA1) * mean + 2 * (1 - BETA2) * gradient * square, (BETA1 * mean, BETA2 * square)

    def _weight(self, beta: float) -> Tensor:
        """1 − β^t: the total weight of the gradients so far."""
        return -torch.expm1(self.steps.to(self.mean.dtype) * math.log(beta))

    def _root(self) -> Tensor:
        return self.square.sqrt().div_(self._weight(BETA2).sqrt())
