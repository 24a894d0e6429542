"""Brings batches to a learner, read ahead by worker processes where the task asks for them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch.utils.data import DataLoader

from bisweep.tasks.modules.batches import Reader, Request


class Feed:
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
            ended = (each for draws in draws_from(step) for each in (*draws, None))
            self._ahead = iter(self._loader(ended, prefetch_factor=depth))
        self._ready = dict(takewhile(lambda item: item is not None, self._ahead))
        self._next_step = step + 1

    def one(self, request: Request) -> Any:
        batch = self._ready.pop(request.key) if request.key in self._ready else self._reader.read(request)
        return self._reader.on_device(batch)

    def each(self, split: str, requests: Iterable[Request]) -> Iterator[tuple[Request, Any]]:
        """A pass over many batches, of which only a few are in memory at once."""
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
