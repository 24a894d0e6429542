"""Ready-made penalties and feasible sets. Each acts along the last dimension of a tensor.

A set is called as `project`, and has a `prox` that keeps θ within it. A penalty is called as `penalty`, and
has the `prox` that belongs to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bisweep.errors import UsageError
from bisweep.methods.core.rowwise import PerRow

#: A penalty's weights, or a function that makes them from v.
Weight = float | Tensor | Callable[[Any], Tensor]


class FeasibleSet:
    def __call__(self, x: Tensor) -> Tensor:
        """The point of the set that is nearest to `x`."""
        raise NotImplementedError

    def prox(self, v: Any, theta: Tensor, step: PerRow) -> Tensor:
        return self(theta)


@dataclass(frozen=True)
class Box(FeasibleSet):
    """Every entry lies between `low` and `high`, each a number or a tensor."""

    low: Any
    high: Any

    def __post_init__(self) -> None:
        if not torch.as_tensor(self.low <= self.high).all():
            raise UsageError(f"a box needs low <= high, not {self.low} and {self.high}")
        if isinstance(self.low + self.high, Tensor):  # torch clamps between two numbers or two tensors
            zero = torch.zeros_like(self.low + self.high)
            vars(self).update(low=self.low + zero, high=self.high + zero)

    def __call__(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


@dataclass(frozen=True)
class Simplex(FeasibleSet):
    """The entries are at least 0, and add up to `total`."""

    total: float = 1.0

    def __post_init__(self) -> None:
        if not self.total > 0:
            raise UsageError(f"a simplex needs a total above 0, not {self.total}")

    def __call__(self, x: Tensor) -> Tensor:
        # Each k gives the shift that would be right if the k largest entries stayed. The greatest is.
        excess = x.sort(descending=True).values.cumsum(-1) - self.total
        shifts = excess / torch.arange(1, x.shape[-1] + 1, device=x.device)
        return (x - shifts.max(-1, keepdim=True).values).relu()


@dataclass(frozen=True)
class Ball(FeasibleSet):
    """The Euclidean norm is at most `radius`."""

    radius: float = 1.0

    def __post_init__(self) -> None:
        if not self.radius > 0:
            raise UsageError(f"a ball needs a radius above 0, not {self.radius}")

    def __call__(self, x: Tensor) -> Tensor:
        return x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) / self.radius).clamp(min=1)


@dataclass(frozen=True)
class L1:
    """The weighted 1-norm of θ. `weight` is one number, one for each entry, or a function from v to that."""

    weight: Weight

    def __call__(self, v: Any, theta: Tensor) -> Tensor:
        return (_weights(self.weight, v) * theta.abs()).sum(-1, keepdim=True)

    def prox(self, v: Any, theta: Tensor, step: PerRow) -> Tensor:
        threshold = step * _weights(self.weight, v)
        return torch.where(theta.abs() >= threshold, theta - threshold * theta.sign(), 0.0)


@dataclass(frozen=True)
class GroupLasso:
    """h = Σ_G w_G ‖θ_G‖, with a `weight` as for `L1`. `groups` has each entry's group, numbered from 0."""

    weight: Weight
    groups: Sequence[int] | Tensor

    def __post_init__(self) -> None:
        groups = torch.as_tensor(self.groups)
        if groups.ndim != 1 or not len(groups) or groups.is_floating_point() or groups.min() < 0:
            raise UsageError("groups must list a whole number, from 0 up, for each entry")
        vars(self).update(groups=groups.long(), _count=int(groups.max()) + 1)

    def __call__(self, v: Any, theta: Tensor) -> Tensor:
        return (_weights(self.weight, v) * self._norms(theta)).sum(-1, keepdim=True)

    def prox(self, v: Any, theta: Tensor, step: PerRow) -> Tensor:
        norms = self._norms(theta)
        kept = (norms - step * _weights(self.weight, v)).relu() / torch.where(norms > 0, norms, 1.0)
        return theta * kept[..., self.groups]

    def _norms(self, theta: Tensor) -> Tensor:
        groups = torch.as_tensor(self.groups, device=theta.device)
        zeros = theta.new_zeros(*theta.shape[:-1], vars(self)["_count"])
        squares = zeros.index_add(-1, groups, theta.square())
        # The root has no derivative at 0, where a whole group is switched off.
        return torch.where(squares > 0, squares, 1.0).sqrt() * (squares > 0)


def _weights(weight: Weight, v: Any) -> PerRow:
    return weight(v) if callable(weight) else weight
