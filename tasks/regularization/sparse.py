"""Labelled sparse rows, and their two products with a pack of linear models."""

from dataclasses import dataclass
from functools import cached_property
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
        side_by_side = dense.transpose(0, 1).reshape(self.width, pack * classes)
        # A weighted bag is a row of a CSR product, and on a CPU its kernel is about twice as quick.
        product = embedding_bag(
            self.columns,
            side_by_side,
            self.offsets,
            mode="sum",
            per_sample_weights=self.entries,
            include_last_offset=True,
        )
        return product.view(-1, pack, classes).transpose(0, 1).contiguous()


class SparseRows:
    """X and its labels on a device. All arguments are on the CPU, where batches are cut."""

    def __init__(self, x: Csr, labels: Tensor, device: torch.device, transposed: Csr | None = None) -> None:
        self._host_x, self._host_labels, self._host_transposed = x, labels, transposed
        self.device = device
        self.x = x.to(device)
        self.labels = labels.to(device)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def transposed(self) -> Csr:
        """Xᵀ in rows of its own: gathering along them is many times quicker than scattering along X's."""
        return (self._host_transposed or Csr.from_scipy(self._as_scipy.T)).to(self.device)

    def batch(self, rows: Tensor) -> "SparseRows":
        x = Csr.from_scipy(self._as_scipy[rows.numpy()])
        return SparseRows(x, self._host_labels[rows], self.device)

    @cached_property
    def _as_scipy(self) -> Any:
        return self._host_x.to_scipy()
