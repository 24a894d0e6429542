"""The two matrix products that hyper-cleaning spends its time in, on all rows and on a batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from bisweep.tasks.onednn import addmm, times_transposed

#: On a CPU, rows go through a product and its softmax in blocks that stay in the cache.
BLOCK_ROWS = 1250


class Taken:
    """A batch's rows of X."""

    x: Tensor

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def forward(self, weights: Tensor) -> Tensor:
        """`[K, d + 1]` → weights · Xᵀ."""
        return times_transposed(weights, self.x)

    def backward(self, residuals: Tensor, alpha: float, start: Tensor, beta: float) -> Tensor:
        """alpha · residuals · X + beta · start."""
        return addmm(start, residuals, self.x, beta, alpha)


class Features(ABC):
    """X `[n, d + 1]`: standardised rows, and a last column of ones for the bias.

    Data rows run along the last axis of every result, so that a softmax over classes vectorises.
    """

    def __init__(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.width, self.dtype, self.device = width, dtype, device
        self._block_rows = BLOCK_ROWS if device.type == "cpu" else rows

    def split(self, per_row: Tensor) -> Sequence[Tensor]:
        """`[..., n]` → each block's part."""
        return per_row.split(self._block_rows, dim=-1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The reverse of `split`."""
        return torch.cat(list(parts), dim=-1) if len(parts) > 1 else parts[0]

    @abstractmethod
    def forward(self, weights: Tensor) -> Iterator[Tensor]:
        """`[K, d + 1]` → weights · Xᵀ, as a new `[K, rows]` tensor for each block."""

    @abstractmethod
    def backward(self, residuals: Iterable[Tensor]) -> Tensor:
        """`[K, rows]` for each block → residuals · X, `[K, d + 1]`."""

    @abstractmethod
    def take(self, rows: Tensor) -> Taken:
        """These rows of X."""


class DenseFeatures(Features):
    def __init__(self, raw: Tensor, mean: float, deviation: float) -> None:
        dtype = torch.promote_types(raw.dtype, torch.float32)
        super().__init__(len(raw), raw.shape[1] + 1, dtype, raw.device)
        self._matrix = raw.new_ones(len(raw), self.width, dtype=dtype)
        self._matrix[:, :-1].copy_(raw).sub_(mean).div_(deviation)
        self._blocks = self._matrix.split(self._block_rows)

    def forward(self, weights: Tensor) -> Iterator[Tensor]:
        return (times_transposed(weights, block) for block in self._blocks)

    def backward(self, residuals: Iterable[Tensor]) -> Tensor:
        parts = (times_transposed(part, block.T) for part, block in zip(residuals, self._blocks, strict=True))
        return reduce(Tensor.add_, parts)

    def take(self, rows: Tensor) -> Taken:
        return Taken(self._matrix.index_select(0, rows))
