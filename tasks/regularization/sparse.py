"""Labelled sparse rows, and their transpose, on a device."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bisweep.tasks.csr import Csr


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
        cut = self._as_scipy[rows.numpy()]
        batch = SparseRows(Csr.from_scipy(cut), self._host_labels[rows], self.device)
        batch._as_scipy = cut
        return batch

    @cached_property
    def _as_scipy(self) -> Any:
        return self._host_x.to_scipy()
