"""Reads batches from a task's data sets, in worker processes where the task asks for them."""

import hashlib
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from bisweep.errors import UsageError
from bisweep.tasks.base import CPU
from bisweep.tasks.modules.calls import blaming, cloned, key_of, map_tensors, seeded, tensors_of
from bisweep.tasks.modules.members import Members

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
    """Cuts these rows, or so many from the first, into chunks."""
    size = rows if isinstance(rows, int) else rows.shape[0]
    count, base = -(-size // chunk_rows), key_of(seed, step, split)
    for index in range(count):
        # Strided, so that no chunk has one class of sorted data, or is a last one of a single row.
        if isinstance(rows, int):
            chunk = torch.arange(index, size, count)
        else:
            chunk = rows[index::count] if count > 1 else rows
        yield Request(split, chunk, zlib.crc32(chunk.numpy().tobytes(), base))


class Reader:
    """Reads a task's rows. It opens a split when first asked for it, so test stays shut during a search."""

    def __init__(self, task: Members, seed: int, device: torch.device = CPU) -> None:
        self.task, self.seed, self.device = task, seed, device
        self._datasets: dict[str, Any] = {}
        #: The splits whose tensors are kept on the device.
        self._resident: dict[str, list[Tensor]] = {}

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
        return self.read_parts(request, [slice(None)])[0]

    def fetch(self, request: Request) -> Any:
        """The request's batch, on the device."""
        tensors, rows = self._resident.get(request.split), request.rows
        if tensors and rows.shape[0] < tensors[0].shape[0]:  # the usual case, which a replayed step feels
            rows = rows.to(self.device, non_blocking=True)
            return [tensor.index_select(0, rows) for tensor in tensors]
        return self.on_device(self.read(request))

    def read_parts(self, request: Request, parts: Sequence[slice]) -> list[Any]:
        """A batch for each part of the request's rows. A row is read, and so augmented, once for them all."""
        dataset, rows = self.dataset(request.split), request.rows
        if self.is_tensors(request.split):
            if len(rows) == len(dataset) and torch.equal(rows, torch.arange(len(rows))):
                return [[tensor[part] for tensor in dataset.tensors] for part in parts]
            return [[tensor[rows[part]] for tensor in dataset.tensors] for part in parts]
        label = f"the data set of {request.split!r}"
        with seeded(key_of(request.key, "augmentation")):
            with blaming(f"reading {label}"):
                many = getattr(dataset, "__getitems__", None)
                items = many(rows.tolist()) if many else [dataset[row] for row in rows.tolist()]
            with blaming(f"{self.task.label('collate')} of rows from {label}"):
                return [self.task.collate(items if part == slice(None) else items[part]) for part in parts]

    def on_device(self, batch: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self.device, non_blocking=tensor.is_pinned()), batch)

    def first(self, split: str, rows: int) -> tuple[Any, int]:
        """A copy of a chunk of at most so many rows, which are spread over the split, and its size."""
        request = next(requests(split, self.rows(split), rows, self.seed, 0))
        return cloned(self.on_device(self.read(request))), len(request.rows)

    def spread(self, split: str, rows: int) -> Request:
        """The request for so many rows at even spaces, or for all if there are no more."""
        total = self.rows(split)
        rows = min(rows, total)
        return Request(split, torch.arange(rows) * total // rows, key=0)

    def checksum(self, split: str) -> bytes:
        """A quick checksum of a split. Sweep folders store it, so its value must not change."""
        dataset = self.dataset(split)
        digest, rows, size = hashlib.sha256(str(len(dataset)).encode()), 0, 0
        # torchvision's data sets keep their labels apart, so a change to any one of them can be seen.
        targets: Any = getattr(dataset, "targets", None)
        digest.update(repr(targets.tolist() if hasattr(targets, "tolist") else _plain(targets)).encode())
        whole = self._is_resident(dataset)
        for request in requests(split, len(dataset), len(dataset) if whole else 32, self.seed, 0):
            batch = self.read(request)
            for tensor in tensors_of(batch):
                data = tensor.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8)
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
            self._resident[split] = [tensor.to(self.device) for tensor in dataset.tensors]
            return TensorDataset(*self._resident[split])
        return dataset

    def _is_resident(self, dataset: Any) -> bool:
        if type(dataset) is not TensorDataset or self.task.overrides("collate"):
            return False
        return sum(tensor.numel() * tensor.element_size() for tensor in dataset.tensors) <= RESIDENT_BYTES

    def __getitem__(self, request: Request | None) -> tuple[int, Any] | None:
        """Reads a batch for a `DataLoader`'s worker. None marks the end of a step."""
        return (request.key, self.read(request)) if request else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker that is spawned, as on macOS, could not import a plugin's classes by name.
        for module in {sys.modules.get(kind.__module__) for kind in type(self.task).__mro__}:
            if module and module.__spec__ is None:
                cloudpickle.register_pickle_by_value(module)
        return _reopen, (cloudpickle.dumps(self.task), self.seed)


class Feed:
    """Brings batches to a learner's device, read ahead where the task has `loader_workers`."""

    def __init__(self, reader: Reader, workers: int) -> None:
        self._reader, self._workers = reader, workers
        self._ready: dict[int, Any] = {}
        self._ahead: Iterator[Any] | None = None
        self._next_step = 0
        self._passes: dict[str, tuple[list[Request], DataLoader]] = {}

    def wants(self, split: str) -> bool:
        """Whether workers read this split."""
        return bool(self._workers) and not self._reader.is_tensors(split)

    def begin(self, step: int, draws_from: Callable[[int], Iterator[Sequence[Request]]]) -> None:
        """Collects a step's batches. `draws_from` foretells those of each step, from a given one on."""
        if self._ahead is None or step != self._next_step:
            depth = len(next(draws_from(step))) // self._workers + 2
            ended = (request for draws in draws_from(step) for request in (*draws, None))
            self._ahead = iter(self._loader(ended, prefetch_factor=depth))
        self._ready = dict(takewhile(lambda item: item is not None, self._ahead))
        self._next_step = step + 1

    def one(self, request: Request) -> Any:
        if request.key in self._ready:
            return self._reader.on_device(self._ready.pop(request.key))
        return self._reader.fetch(request)

    def stream(self, split: str, requests: Iterable[Request]) -> Iterator[tuple[Request, Any]]:
        """Yields many batches, of which only a few are in memory at once."""
        if not self.wants(split):
            yield from ((request, self.one(request)) for request in requests)
            return
        if split not in self._passes:
            order: list[Request] = []
            self._passes[split] = order, self._loader(order, persistent_workers=True)
        order, loader = self._passes[split]
        order[:] = requests
        for request, (_, batch) in zip(order, loader, strict=True):
            yield request, self._reader.on_device(batch)

    def _loader(self, requests: Iterable[Request | None], **options: Any) -> DataLoader:
        return DataLoader(
            self._reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=requests,
            num_workers=self._workers,
            collate_fn=_as_it_is,
            pin_memory=self._reader.device.type == "cuda",
            generator=torch.Generator(),  # else it would draw from the global one
            **options,
        )


def _as_it_is(item: Any) -> Any:
    return item


def _reopen(task: bytes, seed: int) -> Reader:
    return Reader(cloudpickle.loads(task), seed)


def _plain(batch: Any) -> Any:
    """The text and numbers in a batch. Other objects' `repr` may hold an address."""
    if isinstance(batch, Mapping):
        return {name: _plain(part) for name, part in batch.items()}
    if isinstance(batch, tuple | list):
        return [_plain(part) for part in batch]
    return batch if isinstance(batch, str | bytes | int | float) else None
