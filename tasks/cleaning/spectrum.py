"""The second moments of the rows, from which g's Hessian is guessed so that a solve needs few iterations."""

from dataclasses import dataclass

import torch
from torch import Tensor

#: Beyond this width, whitening costs more than the iterations that it saves.
WIDEST_WHITENED = 2000
SPECTRUM_ROWS = 5000
#: A fitted model's variance p(1 − p), summed over the classes, is about this on average.
VARIANCE = 0.1


@dataclass(frozen=True)
class Spectrum:
    """The eigenvalues and eigenvectors of XᵀX / n."""

    values: Tensor
    vectors: Tensor

    @staticmethod
    def of(moments: Tensor) -> "Spectrum":
        values, vectors = torch.linalg.eigh(moments)
        return Spectrum(values.clamp(min=0), vectors)

    def solve(self, ridge: float, v: Tensor, gradient: Tensor) -> Tensor:
        """H⁻¹ · gradient for a pack, were the weights and the classes' variances the same on all rows."""
        rotated = gradient.view(len(v), -1, len(self.values)) @ self.vectors
        curvatures = VARIANCE / rotated.shape[1] * v.mean(dim=1)[:, None, None] * self.values + 2 * ridge
        # Softmax ignores what all the classes share, so there the ridge is the only curvature.
        shared = rotated.mean(dim=1, keepdim=True)
        solved = (rotated - shared).div_(curvatures.clamp(min=1e-8)).add_(shared / (2 * ridge or 1))
        return (solved @ self.vectors.T).view_as(gradient)
