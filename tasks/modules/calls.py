"""How a user's code is called: under a seed, on batches of any shape, and with errors that name it."""

import random
import re
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bisweep.errors import NeedsGpu, ObjectiveError, SweepStopped, UsageError
from bisweep.tasks.base import CPU


def key_of(*parts: object) -> int:
    """A seed that follows from these numbers and names, alike in every process."""
    return zlib.crc32(repr(parts).encode())


@contextmanager
def seeded(key: int, device: torch.device = CPU) -> Iterator[None]:
    """Seeds the global generators of torch, NumPy and Python, and puts them back afterwards."""
    accelerator = torch.get_device_module(device) if device.type in ("cuda", "mps") else None
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    on_device = accelerator.get_rng_state() if accelerator else None
    torch.default_generator.manual_seed(key)
    np.random.seed(key % 2**32)
    random.seed(key)
    if accelerator:
        accelerator.manual_seed(key)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        if accelerator:
            accelerator.set_rng_state(on_device)


@contextmanager
def blaming(label: str, does: str = "raised") -> Iterator[None]:
    """Turns an error into one that names the member of the task in which it arose."""
    try:
        yield
    except (UsageError, SweepStopped, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        words = str(error) or traceback.extract_tb(error.__traceback__)[-1].line or ""  # `assert x.is_cuda`
        kind = NeedsGpu if re.search(r"(?i)cuda|\bgpu|triton|'CPU' backend", words) else ObjectiveError
        raise kind(f"{label} {does} {type(error).__name__}: {error}") from error


def scalar(label: str, value: Any) -> Tensor:
    """`value` as a tensor with no dimension, or an error that says what `label` returned instead."""
    if not isinstance(value, Tensor):
        raise ObjectiveError(f"{label} must return a tensor, not {type(value).__name__}")
    if value.numel() != 1:
        raise ObjectiveError(f"{label} must return a scalar, but returned shape {tuple(value.shape)}")
    return value.reshape(())


def with_weight(label: str, mean: Any) -> tuple[Any, Tensor | None]:
    """Takes apart a mean that may come as a pair, with the total weight that it is a mean over."""
    if not isinstance(mean, tuple) or len(mean) != 2:
        return mean, None
    weight = torch.tensor(mean[1]) if isinstance(mean[1], int | float) else mean[1]
    return mean[0], scalar(f"{label}, for the weight of its mean,", weight).detach()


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
        given = [field.name for field in fields(batch) if field.init]
        return replace(batch, **{name: map_tensors(function, getattr(batch, name)) for name in given})
    return batch


def tensors_of(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, batch)
    return found


def cloned(batch: Any) -> Any:
    """A copy of a batch, which a layer that works in place may overwrite."""
    return map_tensors(Tensor.clone, batch)
