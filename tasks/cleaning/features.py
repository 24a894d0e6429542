"""The two matrix products that hyper-cleaning spends its time in."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from bisweep.tasks import onednn

#: On a CPU, rows go through a product and its softmax in blocks that stay in the cache.
BLOCK_ROWS = 2500
#: A column with a smaller share of non-zero entries is quicker to multiply as a sparse one.
SPARSE_BELOW = 0.25


class Features(ABC):
    """X `[n, d + 1]`: standardised rows, and a last column of ones for the bias.

    Data rows run along the last axis of every result, so that a softmax over classes vectorises.
    """

    def __init__(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.width, self.dtype, self.device = width, dtype, device
        size = BLOCK_ROWS if device.type == "cpu" else rows
        self.blocks = [slice(first, first + size) for first in range(0, rows, size)]

    @abstractmethod
    def forward(self, weights: Tensor) -> Iterator[Tensor]:
        """`[K, d + 1]` → weights · Xᵀ, as a new `[K, rows]` tensor for each block."""

    @abstractmethod
    def backward(self, residuals: Iterable[Tensor]) -> Tensor:
        """`[K, rows]` for each block → residuals · X, `[K, d + 1]`."""

    @abstractmethod
    def take(self, rows: Tensor) -> Tensor:
        """These rows of X."""


def features_of(raw: Tensor, mean: float, deviation: float) -> Features:
    """(raw − mean) / deviation, in the form that multiplies quickest on raw's device."""
    if raw.is_cpu and raw.dtype != torch.float64 and len(raw) >= BLOCK_ROWS:
        sample = raw[:: len(raw) // 1000]
        sparse = (sample != 0).float().mean(dim=0) < SPARSE_BELOW
        # Fewer columns would not repay the transpositions.
        if sparse.sum() >= 100:
            return MixedFeatures(raw, mean, deviation, sparse)
    return DenseFeatures(_standardised(raw, mean, deviation))


class DenseFeatures(Features):
    def __init__(self, matrix: Tensor) -> None:
        super().__init__(len(matrix), matrix.shape[1], matrix.dtype, matrix.device)
        self._matrix = matrix

    def forward(self, weights: Tensor) -> Iterator[Tensor]:
        return (times_transposed(weights, self._matrix[block]) for block in self.blocks)

    def backward(self, residuals: Iterable[Tensor]) -> Tensor:
        pairs = zip(residuals, self.blocks, strict=True)
        total = None
        for residual, block in pairs:
            part = times_transposed(residual, self._matrix[block].T)
            total = part if total is None else total.add_(part)
        assert total is not None
        return total

    def take(self, rows: Tensor) -> Tensor:
        return self._matrix.index_select(0, rows)


class MixedFeatures(Features):
    """Float32 products on a CPU, over raw values: the standardisation is applied to the weights instead.

    So mostly zero columns (an image's margins) stay sparse, and pixels stay bytes until their block is used,
    which matters to small packs, since they wait on memory.
    """

    def __init__(self, raw: Tensor, mean: float, deviation: float, sparse: Tensor) -> None:
        super().__init__(len(raw), raw.shape[1] + 1, torch.float32, raw.device)
        self._raw, self._mean, self._deviation = raw, mean, deviation
        self._sparse_columns = sparse.nonzero().squeeze(1)
        self._dense_columns = F.pad(~sparse, (0, 1), value=True).nonzero().squeeze(1)
        self._order = torch.cat([self._dense_columns, self._sparse_columns]).argsort()
        self._forward_parts: list[tuple[Tensor, _Bags]] = []
        self._backward_parts: list[tuple[Tensor, _Bags]] = []
        for block in self.blocks:
            columns = F.pad(raw[block].T.contiguous(), (0, 0, 0, 1), value=1)
            dense = columns[self._dense_columns]
            row_bags, column_bags = _Bags.both_ways(columns[self._sparse_columns])
            self._forward_parts.append((dense, row_bags))
            # Each product is quickest in its own layout, and bytes are small enough to keep in both.
            by_row = dense.T.contiguous() if raw.dtype == torch.uint8 else dense.T
            self._backward_parts.append((by_row, column_bags))

    def forward(self, weights: Tensor) -> Iterator[Tensor]:
        scaled = weights / self._deviation
        scaled[:, -1] = weights[:, -1] - self._mean * scaled[:, :-1].sum(dim=1)
        table = scaled.T.index_select(0, self._sparse_columns)
        dense_weights = scaled.index_select(1, self._dense_columns)
        for dense, bags in self._forward_parts:
            yield times_transposed(dense_weights, dense.float().T).add_(_transposed(bags.times(table)))

    def backward(self, residuals: Iterable[Tensor]) -> Tensor:
        dense_sum, sparse_sum = torch.zeros(1, 1), torch.zeros(1, 1)
        for residual, (dense, bags) in zip(residuals, self._backward_parts, strict=True):
            dense_sum = times_transposed(residual, dense.float().T).add_(dense_sum)
            sparse_sum = bags.times(_transposed(residual)).add_(sparse_sum)
        total = torch.cat([dense_sum, sparse_sum.T], dim=1).index_select(1, self._order)
        total[:, :-1].sub_(self._mean * total[:, -1:]).div_(self._deviation)
        return total

    def take(self, rows: Tensor) -> Tensor:
        padded, scale, shift = self._for_batches
        x = padded.index_select(0, rows).float()
        return torch.addcmul(shift, x, scale, out=x)

    @cached_property
    def _for_batches(self) -> tuple[Tensor, Tensor, Tensor]:
        """Raw rows with a last column of zeros, and what turns them into X in one pass."""
        shift = F.pad(torch.full((self.width - 1,), -self._mean / self._deviation), (0, 1), value=1)
        return F.pad(self._raw, (0, 1)), torch.full_like(shift, 1 / self._deviation), shift


@dataclass(frozen=True)
class _Bags:
    """A CSR matrix. `embedding_bag` multiplies it with a kernel that is generated for the table's width."""

    indices: Tensor
    offsets: Tensor
    values: Tensor

    @classmethod
    def both_ways(cls, columns: Tensor) -> tuple["_Bags", "_Bags"]:
        """From `[d, rows]`: the matrix with a bag for each row, and with one for each column."""
        column, row = columns.nonzero(as_tuple=True)
        values = columns[column, row].float()
        by_row = row.short().argsort(stable=True)
        return (
            cls(column[by_row].int(), _offsets(row, columns.shape[1]), values[by_row]),
            cls(row.int(), _offsets(column, len(columns)), values),
        )

    def times(self, table: Tensor) -> Tensor:
        return F.embedding_bag(
            self.indices,
            table,
            self.offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


def _offsets(bag_of_entry: Tensor, bags: int) -> Tensor:
    return F.pad(bag_of_entry.bincount(minlength=bags).cumsum(0), (1, 0)).int()


def _standardised(raw: Tensor, mean: float, deviation: float) -> Tensor:
    matrix = raw.new_empty(len(raw), raw.shape[1] + 1, dtype=torch.promote_types(raw.dtype, torch.float32))
    matrix[:, :-1].copy_(raw).sub_(mean).div_(deviation)
    matrix[:, -1] = 1
    return matrix


def times_transposed(a: Tensor, b: Tensor) -> Tensor:
    """a · bᵀ."""
    product = onednn.linear(a, b) if a.numel() * b.shape[0] >= onednn.SMALL_PRODUCT else None
    return F.linear(a, b) if product is None else product


def added_product(start: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    """beta · start + alpha · a · b."""
    product = onednn.linear(a * alpha, b.T) if a.numel() * b.shape[1] >= onednn.SMALL_PRODUCT else None
    return start.addmm(a, b, beta=beta, alpha=alpha) if product is None else product.add_(start, alpha=beta)


def _transposed(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`, twice as quickly: shuffling one pixel's channels is a vectorised transpose."""
    pixel = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, len(matrix)).reshape(-1, len(matrix))
