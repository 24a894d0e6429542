"""Labelled rows, and the memory that keeps a few of each task's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Flat inputs in [0, 1], their labels within their task, and their task's place in the stream."""

    inputs: Tensor
    labels: Tensor
    tasks: Tensor

    @property
    def size(self) -> int:
        return self.labels.shape[0]

    def take(self, index: Tensor | slice) -> "Rows":
        return Rows(self.inputs[index], self.labels[index], self.tasks[index])

    def batches(self, size: int) -> Iterator["Rows"]:
        return (self.take(slice(start, start + size)) for start in range(0, self.size, size))

    def sample(self, size: int, generator: torch.Generator) -> "Rows":
        """Rows drawn without replacement; all of them if there are no more."""
        return self.take(torch.randperm(self.size, generator=generator)[:size])

    def to(self, device: torch.device) -> "Rows":
        return Rows(*(tensor.to(device) for tensor in self))

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        return Rows(*map(torch.cat, zip(*parts, strict=True)))

    @staticmethod
    def none(features: int, device: torch.device) -> "Rows":
        whole_numbers = torch.empty(0, dtype=torch.long, device=device)
        return Rows(torch.empty(0, features, device=device), whole_numbers, whole_numbers)


class RingMemory:
    """The last `capacity` rows of every task, in the order of the stream."""

    def __init__(self, capacity: int, empty: Rows) -> None:
        self.capacity = capacity
        self.past = self.current = self._empty = empty

    def add(self, rows: Rows) -> None:
        self.current = Rows.join([self.current, rows]).take(slice(-self.capacity, None))

    def end_task(self) -> None:
        self.past, self.current = self.all(), self._empty

    def all(self) -> Rows:
        return Rows.join([self.past, self.current])
