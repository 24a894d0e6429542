"""Errors that name the member of a user's task in which they arose."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bisweep.errors import ObjectiveError, SweepStopped, UsageError


@contextmanager
def blaming(label: str, does: str = "raised") -> Iterator[None]:
    try:
        yield
    except (UsageError, SweepStopped, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ObjectiveError(f"{label} {does} {type(error).__name__}: {error}") from error


def scalar(label: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise ObjectiveError(f"{label} must return a tensor, not {type(value).__name__}")
    if value.numel() != 1:
        raise ObjectiveError(f"{label} must return a scalar, but returned shape {tuple(value.shape)}")
    return value.reshape(())
