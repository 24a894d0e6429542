"""Optimisers on packs. Each is a pair of pure functions, `init` and `update`, whose state is explicit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bisweep.methods.core.rowwise import PerRow, add_scaled, ratio_or_zero, unit
from bisweep.methods.core.scattered import is_scattered

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

#: An optimiser's state for one variable. A checkpoint holds each tensor as `VARIABLE_SLOT`.
Slots = dict[str, Tensor]
#: From the adjoints of an update's direction and new slots, to those of its gradient and old slots.
#: An adjoint that is missing is zero.
Reverse = Callable[[Tensor, Slots], tuple[Tensor, Slots]]


class Optimizer(ABC):
    """Turns gradients into directions. The caller takes the step x − rate · direction."""

    @abstractmethod
    def init(self, x: Tensor) -> Slots:
        """The slots before the first step of `x`."""

    @abstractmethod
    def update(self, gradient: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
        """The direction of the next step, and the slots after it."""

    def reverse(self, gradient: Tensor, slots: Slots) -> Reverse:
        """The derivative of the update that took this `gradient` and left these `slots`."""
        raise NotImplementedError

    def gain(self, k: int) -> PerRow:
        """Step k's direction over the gradient, were that constant. A prox's step must grow by as much."""
        raise NotImplementedError


@dataclass
class Sgd(Optimizer):
    """Heavy-ball steps: b ← μb + gradient. A `momentum` of None saves a pass over the variable."""

    momentum: PerRow | None

    def init(self, x: Tensor) -> Slots:
        return {}

    def update(self, gradient: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
        if self.momentum is None or not slots:
            velocity = gradient
        elif is_scattered(gradient):
            velocity = (self.momentum * slots["velocity"]).index_add_(1, gradient.columns, gradient.entries)
        else:
            velocity = add_scaled(gradient, self.momentum, slots["velocity"])
        return velocity, {"velocity": velocity}

    def reverse(self, gradient: Tensor, slots: Slots) -> Reverse:
        return self.update  # the recursion is linear, and its own transpose

    def gain(self, k: int) -> PerRow:
        return 1.0 if self.momentum is None else (1 - self.momentum ** (k + 1)) / (1 - self.momentum)


class Normalized(Sgd):
    """Heavy-ball steps of length 1."""

    def update(self, gradient: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
        velocity, slots = super().update(gradient, slots)
        return unit(velocity), slots


@dataclass
class Adam(Optimizer):
    """m̂ / (√ŝ + ε), as in `torch.optim.Adam`; or m̂ / √(ŝ + `root_epsilon`), which is smooth at ŝ = 0."""

    root_epsilon: PerRow | None = None

    def init(self, x: Tensor) -> Slots:
        # The steps are whole numbers, which a half-precision float could not count.
        zero, steps = torch.zeros_like(x), x.new_zeros(len(x), 1, dtype=torch.int64)
        return {"adam_mean": zero, "adam_square": zero, "adam_steps": steps}

    def update(self, gradient: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
        slots = {
            "adam_mean": slots["adam_mean"].lerp(gradient, 1 - BETA1),
            "adam_square": torch.addcmul(BETA2 * slots["adam_square"], gradient, gradient, value=1 - BETA2),
            "adam_steps": slots["adam_steps"] + 1,
        }
        return slots["adam_mean"] / self._denominator(self._root(slots), slots), slots

    def reverse(self, gradient: Tensor, slots: Slots) -> Reverse:
        def pull_back(adjoint: Tensor, later: Slots) -> tuple[Tensor, Slots]:
            root = self._root(slots)
            denominator = self._denominator(root, slots)
            direct = adjoint / denominator
            # √s has no derivative at 0. But s is 0 only while every gradient is, and then so is the mean.
            through_root = direct * ratio_or_zero(
                _weight(slots, BETA1) * slots["adam_mean"] / denominator, 2 * _weight(slots, BETA2) * root
            )
            mean, square = later.get("mean", 0.0) + direct, later.get("square", 0.0) - through_root
            of_gradient = (1 - BETA1) * mean + 2 * (1 - BETA2) * gradient * square
            return of_gradient, {"mean": BETA1 * mean, "square": BETA2 * square}

        return pull_back

    def _root(self, slots: Slots) -> Tensor:
        if self.root_epsilon is None:
            return slots["adam_square"].sqrt().div_(_weight(slots, BETA2).sqrt())
        return (slots["adam_square"] / _weight(slots, BETA2)).add_(self.root_epsilon).sqrt_()

    def _denominator(self, root: Tensor, slots: Slots) -> Tensor:
        """What the mean is divided by, the correction of its own bias included."""
        weight = _weight(slots, BETA1)
        return torch.addcmul(EPSILON * weight, weight, root) if self.root_epsilon is None else weight * root


def _weight(slots: Slots, beta: float) -> Tensor:
    """1 − β^t: the total weight of the gradients so far."""
    return -torch.expm1(slots["adam_steps"].to(slots["adam_mean"].dtype) * math.log(beta))


def adam_slots(memory: Mapping[str, Tensor], name: str, like: Tensor) -> Slots:
    """Adam's slots for the variable `name`, from a state's memory; fresh ones before its first step."""
    if f"{name}_adam_steps" not in memory:
        return Adam().init(like)
    return {slot: memory[f"{name}_{slot}"] for slot in ("adam_mean", "adam_square", "adam_steps")}


def named(name: str, slots: Slots) -> dict[str, Tensor]:
    """The slots of the variable `name`, as a state's memory holds them."""
    return {f"{name}_{slot}": tensor for slot, tensor in slots.items()}
