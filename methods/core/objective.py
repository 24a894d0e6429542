"""What a method may ask of f or g."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Point(ABC):
    """An objective at one (v, θ), for a whole pack.

    Each quantity is computed when first read and then kept, so a method that holds on to a point pays
    once for what the quantities share, such as the logits. Nobody may change a result in place.
    """

    @property
    @abstractmethod
    def value(self) -> Tensor:
        """The value, `[P, 1]`."""

    @property
    @abstractmethod
    def grad_v(self) -> Tensor:
        """The gradient in v."""

    @property
    @abstractmethod
    def grad_theta(self) -> Tensor:
        """The gradient in θ."""

    @abstractmethod
    def hvp(self, u: Tensor) -> Tensor:
        """H u: the Hessian in θ times u. Shaped like θ."""

    @abstractmethod
    def mixed(self, u: Tensor) -> Tensor:
        """J u = ∇_v ⟨grad_theta, u⟩. Shaped like v."""

    def expect_products(self) -> None:  # noqa: B027
        """A hint, before `grad_theta` is read, that `hvp` or `mixed` will be too."""


class Objective(ABC):
    """A mean over `rows` data rows, as a function of flat `[P, n]` tensors v and θ."""

    rows: int = 1

    @abstractmethod
    def at(self, v: Tensor, theta: Tensor) -> Point:
        """The objective at this `v` and `theta`. Nothing is computed until it is read."""

    def batch(self, rows: Tensor) -> "Objective":
        """The unbiased estimate from the data rows with these distinct indices (a CPU tensor).

        An objective that cannot be subsampled is its own estimate.
        """
        return self

    def sample(self, size: int, generator: torch.Generator) -> "Objective":
        """A batch drawn without replacement, the same for every configuration of the pack."""
        if size >= self.rows:
            return self
        return self.batch(_distinct(size, self.rows, generator))


def _distinct(size: int, rows: int, generator: torch.Generator) -> Tensor:
    if 32 * size > rows:
        return torch.randperm(rows, generator=generator).narrow_copy(0, 0, size)  # a view keeps all alive
    # Shuffling every row would cost more than a small batch's step. Redrawing the few repeats is as uniform.
    drawn = torch.randint(rows, (size,), generator=generator)
    chosen = drawn.numpy()  # the same memory
    while True:
        chosen.sort()  # NumPy's is several times quicker
        again = (chosen[1:] == chosen[:-1]).nonzero()[0]
        if not len(again):
            return drawn
        chosen[again] = torch.randint(rows, (len(again),), generator=generator).numpy()
