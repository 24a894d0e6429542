"""Reads batches from a task's data sets."""

import hashlib
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from bisweep.errors import UsageError
from bisweep.tasks.modules.blame import blaming
from bisweep.tasks.modules.randomness import CPU, key_of, seeded

if TYPE_CHECKING:
    from bisweep.tasks.modules.task import ModuleTask

#: Tensors of up to this many bytes a split are kept on the device, and enter the checksum whole.
RESIDENT_BYTES = 2**29
#: Of any other data set, the checksum reads rows until it reaches one of these.
CHECKSUM_ROWS, CHECKSUM_BYTES = 2048, 2**25


@dataclass(frozen=True)
class Request:
    """A batch, before it is read. Its augmentation and dropout follow from its key."""

    split: str
    rows: Tensor
    key: int


def requests(split: str, rows: Tensor | int, chunk_rows: int, seed: int, step: int) -> Iterator[Request]:
    """These rows, or so many from the first, in chunks."""
    size = rows if isinstance(rows, int) else len(rows)
    count, base = -(-size // chunk_rows), key_of(seed, step, split)
    for index in range(count):
        # Strided, so that BatchNorm sees neither one class of sorted data nor a last chunk of one row.
        chunk = torch.arange(index, size, count) if isinstance(rows, int) else rows[index::count]
        yield Request(split, chunk, zlib.crc32(chunk.numpy().tobytes(), base))


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    """The batch in new containers, with `function` of each tensor."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped = copy(batch) if isinstance(batch, MutableMapping) else {}
        mapped.update({name: map_tensors(function, part) for name, part in batch.items()})
        return mapped
    if isinstance(batch, tuple | list):
        parts = [map_tensors(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if is_dataclass(batch) and not isinstance(batch, type):
        given = [each.name for each in fields(batch) if each.init]
        return replace(batch, **{name: map_tensors(function, getattr(batch, name)) for name in given})
    return batch


def tensors_of(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, batch)
    return found


class Reader:
    """Opens a split when it is first asked for, so test stays shut during a search."""

    def __init__(self, task: "ModuleTask", seed: int, device: torch.device = CPU) -> None:
        self.task, self.seed, self.device = task, seed, device
        self._datasets: dict[str, Any] = {}

    def dataset(self, split: str) -> Any:
        if split not in self._datasets:
            self._datasets[split] = self._open(split)
        return self._datasets[split]

    def rows(self, split: str) -> int:
        return len(self.dataset(split))

    def is_tensors(self, split: str) -> bool:
        """Whether a batch can be cut from whole tensors, with no work for each row."""
        return type(self.dataset(split)) is TensorDataset and not self.task.overrides("collate")

    def read(self, request: Request) -> Any:
        dataset, rows = self.dataset(request.split), request.rows
        if self.is_tensors(request.split):
            whole = len(rows) == len(dataset) and torch.equal(rows, torch.arange(len(rows)))
            return [each if whole else each[rows] for each in dataset.tensors]
        label = f"the data set of {request.split!r}"
        with seeded(key_of(request.key, "augmentation")):
            with blaming(f"reading {label}"):
                many = getattr(dataset, "__getitems__", None)
                items = many(rows.tolist()) if many else [dataset[row] for row in rows.tolist()]
            with blaming(f"{self.task.label('collate')} of rows from {label}"):
                return self.task.collate(items)

    def on_device(self, batch: Any) -> Any:
        return map_tensors(lambda each: each.to(self.device, non_blocking=each.is_pinned()), batch)

    def first(self, split: str, rows: int) -> tuple[Any, int]:
        """A copy of one batch of about so many rows, spread over the split, and its size."""
        request = next(requests(split, self.rows(split), rows, self.seed, 0))
        return map_tensors(Tensor.clone, self.on_device(self.read(request))), len(request.rows)

    def checksum(self, split: str) -> bytes:
        dataset = self.dataset(split)
        digest, rows, size = hashlib.sha256(str(len(dataset)).encode()), 0, 0
        # torchvision's data sets keep their labels apart, so a change to any one of them can be seen.
        targets: Any = getattr(dataset, "targets", None)
        digest.update(repr(targets.tolist() if hasattr(targets, "tolist") else _plain(targets)).encode())
        whole = self._is_resident(dataset)
        for request in requests(split, len(dataset), len(dataset) if whole else 32, self.seed, 0):
            batch = self.read(request)
            for each in tensors_of(batch):
                data = each.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8)
                digest.update(data.numpy().data)
                size += len(data)
            digest.update(repr(_plain(batch)).encode())
            rows += len(request.rows)
            if rows >= CHECKSUM_ROWS or size >= CHECKSUM_BYTES:
                break
        return digest.digest()

    def _open(self, split: str) -> Any:
        label = f"{self.task.label('dataset')} for {split!r}"
        with blaming(label), seeded(self.seed):
            dataset: Any = self.task.dataset(split, self.seed)
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, IterableDataset | tuple | str):
            raise UsageError(
                f"{label} must return a map-style data set, such as TensorDataset(inputs, targets), "
                f"not {type(dataset).__name__}"
            )
        if not len(dataset):
            raise UsageError(f"{label} has no rows")
        if self._is_resident(dataset):
            return TensorDataset(*(each.to(self.device) for each in dataset.tensors))
        return dataset

    def _is_resident(self, dataset: Any) -> bool:
        if type(dataset) is not TensorDataset or self.task.overrides("collate"):
            return False
        return sum(each.numel() * each.element_size() for each in dataset.tensors) <= RESIDENT_BYTES

    def __getitem__(self, request: Request | None) -> tuple[int, Any] | None:
        """What a `DataLoader`'s worker does."""
        return (request.key, self.read(request)) if request else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker that is spawned, as on macOS, could not import a plugin's classes by name.
        for module in {sys.modules.get(kind.__module__) for kind in type(self.task).__mro__}:
            if module and module.__spec__ is None:
                cloudpickle.register_pickle_by_value(module)
        return _reopen, (cloudpickle.dumps(self.task), self.seed)


def _reopen(task: bytes, seed: int) -> Reader:
    return Reader(cloudpickle.loads(task), seed)


def _plain(batch: Any) -> Any:
    """The text and numbers in a batch. Other objects' `repr` may hold an address."""
    if isinstance(batch, Mapping):
        return {name: _plain(part) for name, part in batch.items()}
    if isinstance(batch, tuple | list):
        return [_plain(part) for part in batch]
    return batch if isinstance(batch, str | bytes | int | float) else None
