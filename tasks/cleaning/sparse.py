"""Float32 products on a CPU, for raw rows that are mostly zeros, such as images of digits.

The standardisation would fill those zeros in, so it is applied to the weights instead.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bisweep.tasks.cleaning.features import BLOCK_ROWS, Features, Taken
from bisweep.tasks.csr import Csr
from bisweep.tasks.onednn import addmm, times_transposed

#: A column with a smaller share of non-zero entries is quicker to multiply as a sparse one.
SPARSE_BELOW = 1 / 3
#: Cutting a sparse batch pays from this many rows, and this many logits for each, if most columns are sparse.
SPARSE_BATCH_ROWS, SPARSE_BATCH_LOGITS = 300, 50


def has_sparse_columns(raw: Tensor) -> bool:
    """Whether a hundred columns or more are sparse. Fewer would not repay the transpositions."""
    if not raw.is_cpu or raw.dtype == torch.float64 or len(raw) < BLOCK_ROWS:
        return False
    return bool((_densities(raw) < SPARSE_BELOW).sum() >= 100)


class MixedFeatures(Features):
    """X in blocks of rows that have their zeros in like places, so that few columns are dense."""

    def __init__(self, raw: Tensor, mean: float, deviation: float) -> None:
        super().__init__(len(raw), raw.shape[1] + 1, torch.float32, raw.device)
        self._raw = F.pad(raw, (0, 1), value=1)
        self._is_mostly_sparse = bool(_densities(raw).median() < SPARSE_BELOW)
        self._order = _like_rows_together(raw)
        self._places = self._order.argsort()
        self._scale = F.pad(torch.full((self.width - 1,), 1 / deviation), (0, 1), value=1)
        self._shift = F.pad(torch.full((self.width - 1,), -mean / deviation), (0, 1))

    def split(self, per_row: Tensor) -> Sequence[Tensor]:
        return super().split(_reordered(per_row, self._order))

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return _reordered(super().join(parts), self._places)

    def forward(self, weights: Tensor) -> Iterator[Tensor]:
        table = self.for_raw_rows(weights)
        return (block.forward(table) for block in self._blocks)

    def backward(self, residuals: Iterable[Tensor]) -> Tensor:
        parts = (block.backward(part) for part, block in zip(residuals, self._blocks, strict=True))
        return self.from_raw_rows(reduce(Tensor.add_, parts))

    def take(self, rows: Tensor) -> Taken:
        if rows.shape[0] >= SPARSE_BATCH_ROWS and self._is_mostly_sparse:
            return _TakenMixed(self, rows)
        return Taken(self.dense_rows(rows))

    def dense_rows(self, rows: Tensor) -> Tensor:
        x = self._raw.index_select(0, rows).float()
        return torch.addcmul(self._shift, x, self._scale, out=x)

    def for_raw_rows(self, weights: Tensor) -> Tensor:
        """`[K, d + 1]` → the `[d + 1, K]` that gives the same logits from raw rows."""
        scaled = weights * self._scale
        scaled[:, -1] += weights @ self._shift
        return _transposed(scaled)

    def from_raw_rows(self, totals: Tensor) -> Tensor:
        """The `[d + 1, K]` product of raw rows with residuals → residuals · X."""
        return _transposed(totals).mul_(self._scale).addr_(totals[-1], self._shift)

    @cached_property
    def whole(self) -> "_Block":
        """All rows in their own order, for batches to be cut from."""
        return _Block.of(self._raw)

    @cached_property
    def _blocks(self) -> list["_Block"]:
        return [_Block.of(self._raw.index_select(0, rows)) for rows in self._order.split(BLOCK_ROWS)]


class _Block:
    """Raw rows: the `dense` entries of their busy `columns`, and the `rest` as a SciPy matrix.

    Pixels stay bytes until they are used, which matters to small packs, since they wait on memory.
    """

    def __init__(self, columns: Tensor, dense: Tensor, rest: Any) -> None:
        self._columns, self._dense, self._rest = columns, dense, rest

    @staticmethod
    def of(raw: Tensor) -> "_Block":
        from scipy.sparse import csr_array

        is_busy = _densities(raw) >= SPARSE_BELOW
        columns = is_busy.nonzero().squeeze(1)
        rest = csr_array((raw * ~is_busy).numpy(), dtype="float32")
        return _Block(columns, raw.index_select(1, columns), rest)

    def take(self, rows: Tensor) -> "_Block":
        return _Block(self._columns, self._dense.index_select(0, rows).float(), self._rest[rows.numpy()])

    def forward(self, table: Tensor) -> Tensor:
        logits = _transposed(self._by_row.product(table))
        return addmm(logits, table.index_select(0, self._columns).T, self._dense.float().T)

    def backward(self, residuals: Tensor) -> Tensor:
        dense = times_transposed(residuals, self._dense.float().T)
        totals = self._by_column.product(_transposed(residuals))
        return totals.index_copy_(0, self._columns, _transposed(dense))

    @cached_property
    def _by_row(self) -> Csr:
        return Csr.from_scipy(self._rest)

    @cached_property
    def _by_column(self) -> Csr:
        return Csr.from_scipy(self._rest.T)


class _TakenMixed(Taken):
    """A batch's rows, made dense or sparse when first needed. Which is quicker depends on the pack."""

    def __init__(self, features: MixedFeatures, rows: Tensor) -> None:
        self._features, self._rows = features, rows

    def forward(self, weights: Tensor) -> Tensor:
        if weights.shape[0] < SPARSE_BATCH_LOGITS:
            return super().forward(weights)
        return self._block.forward(self._features.for_raw_rows(weights))

    def backward(self, residuals: Tensor, alpha: float, start: Tensor, beta: float) -> Tensor:
        if residuals.shape[0] < SPARSE_BATCH_LOGITS:
            return super().backward(residuals, alpha, start, beta)
        return self._features.from_raw_rows(self._block.backward(residuals * alpha)).add_(start, alpha=beta)

    @cached_property
    def x(self) -> Tensor:  # type: ignore[override]
        return self._features.dense_rows(self._rows)

    @cached_property
    def _block(self) -> _Block:
        return self._features.whole.take(self._rows)


def _like_rows_together(raw: Tensor) -> Tensor:
    """An order of the rows, from halving them again and again along the axis where zeros differ most."""
    sample = (_sample(raw) != 0).float()
    sample -= sample.mean(dim=0)
    axes = sample[:16].T
    for _ in range(4):
        axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
    places = torch.cat([(block != 0).float() @ axes for block in raw.split(BLOCK_ROWS)]).double()

    def halved(rows: Tensor) -> Tensor:
        if len(rows) <= BLOCK_ROWS:
            return rows
        points = places[rows]
        rows = rows[(points @ torch.linalg.eigh(points.T.cov()).eigenvectors[:, -1]).argsort(stable=True)]
        middle = math.ceil(len(rows) / BLOCK_ROWS) // 2 * BLOCK_ROWS
        return torch.cat([halved(rows[:middle]), halved(rows[middle:])])

    return halved(torch.arange(len(raw)))


def _densities(raw: Tensor) -> Tensor:
    """Each column's share of non-zero entries, among about a thousand rows."""
    return (_sample(raw) != 0).float().mean(dim=0)


def _sample(raw: Tensor) -> Tensor:
    return raw[:: max(1, len(raw) // 1000)]


def _reordered(per_row: Tensor, order: Tensor) -> Tensor:
    # `index_select` is quick only in two dimensions.
    return per_row.reshape(-1, len(order)).index_select(1, order).view(per_row.shape)


def _transposed(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`, twice as quickly: shuffling one pixel's channels is a vectorised transpose."""
    rows, entries = matrix.shape[0], matrix.numel()
    pixel = matrix.contiguous().as_strided((1, entries, 1, 1), (entries, 1, entries, entries))
    return F.channel_shuffle(pixel, rows).view(-1, rows)
