"""Measures how much memory a pass takes, from the tensors that it makes of a few rows."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from bisweep.tasks.modules.batches import Reader
from bisweep.tasks.modules.calls import tensors_of
from bisweep.tasks.modules.kernels import uncompiled
from bisweep.tasks.modules.parameters import Networks
from bisweep.torch_private import DispatchMode

#: Few layers have this width, so that a tensor of rows is seldom taken for one of weights.
ROWS = 7


@dataclass(frozen=True)
class Activations:
    """The bytes that one configuration's pass holds at its peak, the weights and their gradients aside."""

    per_row: float
    #: For a loss that sets each row against each other row.
    per_pair: float

    def of(self, rows: int) -> float:
        return rows * (self.per_row + rows * self.per_pair)

    def most_rows(self, size: float) -> int:
        """About how many rows fit in `size` bytes."""
        return int(min(size / (self.per_row + 1), (size / (self.per_pair + 1e-9)) ** 0.5))


def measure(run: Callable[[Any, int], object], reader: Reader, split: str, networks: Networks) -> Activations:
    """Measures `run`, which is given a batch of the split and its size."""
    request = reader.spread(split, min(ROWS, reader.task.chunk_rows))
    batch, rows = reader.on_device(reader.read(request)), len(request.rows)
    weights = [tensor.numel() for tensor in (*networks.both.parameters(), *networks.both.buffers())]
    with uncompiled(), _Peak({*weights, sum(networks.v.sizes), sum(networks.theta.sizes)}, rows) as peak:
        run(batch, rows)
    return Activations(peak.most / rows, peak.most_of_pairs / rows**2)


def peak_bytes(run: Callable[[], object]) -> int:
    """The most bytes that the tensors which `run` makes hold at once."""
    with uncompiled(), _Peak(set(), 0) as peak:
        run()
    return peak.most


class _Peak(DispatchMode):
    """Follows the bytes of the tensors that operators make, but for those of the `ignored` sizes."""

    def __init__(self, ignored: set[int], rows: int) -> None:
        super().__init__()
        self._ignored, self._rows = ignored, rows
        self._now = self._now_of_pairs = self.most = self.most_of_pairs = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tensors_of(args) if x.layout == torch.strided}
        for tensor in tensors_of(list(result) if isinstance(result, tuple) else result):
            if tensor.layout == torch.strided and tensor.numel() not in self._ignored:
                storage = tensor.untyped_storage()
                if id(storage) not in given:
                    is_of_pairs = self._rows > 2 and tensor.shape[:2] == (self._rows, self._rows)
                    self._count(storage.nbytes(), is_of_pairs)
                    weakref.finalize(storage, self._count, -storage.nbytes(), is_of_pairs)
        return result

    def _count(self, size: int, is_of_pairs: bool) -> None:
        self._now += size
        self._now_of_pairs += size if is_of_pairs else 0
        self.most, self.most_of_pairs = max(self.most, self._now), max(self.most_of_pairs, self._now_of_pairs)
