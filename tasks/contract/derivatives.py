"""Holds an objective's derivatives against central finite differences."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from bisweep.methods import Objective, Point

#: By type, the relative error that passes and the lengths of step to try. One that crosses the kink of a
#: ReLU or a pooling layer is far off, and so is one that drowns in rounding, so any one length may pass.
FINE = 1e-5, (1e-7, 1e-9, 1e-5, 1e-8, 1e-6, 1e-10, 1e-4, 1e-3)
COARSE = 2e-2, (3e-3, 1e-3, 1e-2)
#: An error shows along one random direction but for 1% of the time.
DIRECTIONS = 2


@dataclass(frozen=True)
class Mismatch:
    #: Such as "gradient in v".
    what: str
    error: float
    #: False where the finite differences disagree among themselves, so that nothing is known.
    is_certain: bool

    def __str__(self) -> str:
        if self.is_certain:
            return f"{self.what} differs from finite differences by {100 * self.error:.3g}%"
        return f"{self.what} could not be checked, because finite differences of it do not settle"


class Differences:
    """Checks derivatives near a (v, θ) of one configuration. `fixed` marks the entries that never move."""

    def __init__(self, objective: Objective, v: Tensor, theta: Tensor, fixed: Mapping[str, Tensor]) -> None:
        self._fixed = fixed
        self._objective, self._generator = objective, torch.Generator().manual_seed(0)
        self._at = {"v": self._nudged(v), "theta": self._nudged(theta)}
        self._steps: tuple[float, ...]
        self._tolerance, self._steps = FINE if theta.dtype == torch.float64 else COARSE
        self._centre = self._point()
        _ = self._centre.grad_theta  # raises now if an operation lacks this type

    def repeats(self) -> bool:
        """Whether the objective is a function at all."""
        first, again = self._centre.value, self._point().value
        return torch.allclose(first, again, rtol=self._tolerance**2, atol=0, equal_nan=True)

    def of_gradients(self) -> Mismatch | None:
        point = self._centre
        for name, gradient in {"theta": point.grad_theta, "v": point.grad_v}.items():
            for _ in range(DIRECTIONS):
                along = self._direction(name)
                # Its usual size along such a direction, since the product itself may be near 0 by chance.
                size = float(gradient.norm() * along.square().mean().sqrt())
                slope = self._slope(name, along, lambda point: (point.value,))
                found = (gradient * along).sum()
                if mismatch := self._compare(f"gradient in {name}", found, slope, 0, point.value, size):
                    return mismatch
        return None

    def of_products(self) -> Mismatch | None:
        point, u = self._centre, self._direction("theta")
        slope = self._slope("theta", u, lambda point: (point.grad_theta, point.grad_v))
        hvp, mixed = point.hvp(u), point.mixed(u)
        of_hvp = self._compare("second derivative in theta", hvp, slope, 0, point.grad_theta)
        return of_hvp or self._compare("mixed second derivative", mixed, slope, 1, point.grad_v)

    def _compare(
        self, what: str, found: Tensor, slope: Callable, part: int, of: Tensor, size: float = 0.0
    ) -> Mismatch | None:
        """How `found`, the derivative of `of`, differs from its estimates `slope(step)[part]`, if it does."""
        rounding = 10 * torch.finfo(of.dtype).eps * float(of.norm()) / max(self._steps)
        size, misses = max(size, float(found.norm())), {}
        for step in self._steps:
            misses[step] = float((slope(step)[part] - found).norm().nan_to_num(torch.inf, torch.inf))
            if misses[step] <= self._tolerance * size + rounding:
                return None
        for first, second in combinations(self._steps, 2):
            estimate, miss = slope(first)[part], misses[first]
            if (estimate - slope(second)[part]).norm() < miss / 4 and miss <= 10 * min(misses.values()):
                error = miss / max(size, float(estimate.norm())) if found.isfinite().all() else 1.0
                return Mismatch(what, error, is_certain=True)
        return Mismatch(what, torch.nan, is_certain=False)

    def _slope(self, name: str, along: Tensor, read: Callable[[Point], tuple[Tensor, ...]]) -> Callable:
        @cache
        def slope(step: float) -> list[Tensor]:
            ahead, behind = (read(self._point(**{name: self._at[name] + h * along})) for h in (step, -step))
            return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]

        return slope

    def _point(self, **moved: Tensor) -> Point:
        return self._objective.at(*(self._at | moved).values())

    def _direction(self, name: str) -> Tensor:
        like = self._at[name]
        along = torch.randn(like.shape, generator=self._generator).to(like) * like.square().mean().sqrt()
        return along.masked_fill(self._fixed[name].to(like.device), 0) if self._fixed else along

    def _nudged(self, start: Tensor) -> Tensor:
        """Moves a start off a kink, or a zero layer that hides the rest. What is within [0, 1] stays so."""
        share = (0.5 + torch.rand(start.shape, generator=self._generator)).to(start) / 100
        return torch.where(start == 0, share, start * (1 - share))
