"""The data folder, and files in it that are built once however many processes ask together."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from bisweep.files import replacing
from bisweep.tasks.base import DataError

CACHE_FORMAT = 1


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "bisweep"


def data_folder() -> Path:
    """`$BISWEEP_DATA`, else the user's cache folder."""
    return Path(os.environ.get("BISWEEP_DATA") or user_cache()).expanduser()


def cache_path(name: str) -> Path:
    return data_folder() / f"bisweep-v{CACHE_FORMAT}" / f"{name}.pt"


@contextmanager
def building(name: str) -> Iterator[None]:
    """Keeps other processes from building `name`, and from downloading what it is built from."""
    path = cache_path(name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            yield
    except OSError as error:
        raise DataError(f"cannot write {path}: {error}. Set BISWEEP_DATA to a folder with room.") from error


def fetched(name: str, sources: Sequence[Path], download: Callable[[Path], None]) -> list[Path]:
    """The file of `name` if it is built; else its sources, of which the missing ones are downloaded."""
    if cache_path(name).exists():
        return [cache_path(name)]
    for source in (path for path in sources if not path.exists()):
        with building(name):
            if not source.exists():
                download(source)
    return list(sources)


def cached(name: str, build: Callable[[], Any]) -> Any:
    """The tensors and plain values stored as `name`, built first if need be.

    They are mapped rather than read, so the processes of one node share one copy in memory.
    """
    path = cache_path(name)
    if not path.exists():
        with building(name):
            if not path.exists():
                contents = build()
                with replacing(path) as partial, partial.open("wb") as file:
                    torch.save(contents, file)
    try:
        return torch.load(path, mmap=True, weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise DataError(
            f"the cached file {path} is damaged. Delete it, and it will be built again."
        ) from error


def checksum(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]
