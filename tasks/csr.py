"""A sparse matrix, and its product with a pack of linear models."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


@dataclass(frozen=True)
class Csr:
    """A matrix in compressed sparse rows."""

    offsets: Tensor
    columns: Tensor
    entries: Tensor
    width: int

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        matrix = matrix.tocsr()
        matrix.sort_indices()
        offsets, columns = (torch.from_numpy(part).int() for part in (matrix.indptr, matrix.indices))
        return cls(offsets, columns, torch.from_numpy(matrix.data), int(matrix.shape[1]))

    def to_scipy(self) -> Any:
        from scipy.sparse import csr_array  # a full-batch trial never pays for this import

        parts = (self.entries.numpy(), self.columns.numpy(), self.offsets.numpy())
        return csr_array(parts, shape=(len(self.offsets) - 1, self.width))

    def to(self, device: torch.device) -> "Csr":
        return Csr(self.offsets.to(device), self.columns.to(device), self.entries.to(device), self.width)

    def times(self, dense: Tensor) -> Tensor:
        """`[P, width, C]` → a new `[P, height, C]`."""
        pack, _, classes = dense.shape
        product = self.product(dense.transpose(0, 1).reshape(self.width, pack * classes))
        return product.view(-1, pack, classes).transpose(0, 1).contiguous()

    def product(self, dense: Tensor) -> Tensor:
        """`[width, K]` → a new `[height, K]`."""
        # A weighted bag is a row of a CSR product, and on a CPU its kernel is about twice as quick.
        return embedding_bag(
            self.columns,
            dense,
            self.offsets,
            mode="sum",
            per_sample_weights=self.entries,
            include_last_offset=True,
        )
