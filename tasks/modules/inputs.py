"""Describes the rows and weights that a task reads, so that a resumed sweep notices a change in them."""

import hashlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from bisweep.tasks.base import Inputs
from bisweep.tasks.modules.batches import Reader, requests

#: A data set is read in full up to these limits. Beyond them, the sample has the size of the third.
MOST_ROWS, MOST_BYTES, SAMPLE_BYTES = 100_000, 2**30, 2**25
#: An array that is larger than this is probably mapped from a file, and is left to that file.
MOST_ARRAY_BYTES = 2**32
BATCH_ROWS, SAMPLE_BATCHES = 32, 64
#: A sample that opens more files than this has a file for each row or shard.
FEW_FILES = 16
BLOCK_ENTRIES = 2**16


def describe_rows(reader: Reader, split: str) -> Inputs:
    """A checksum of every row of a split that `reader` has not opened yet.

    Of a split past the limits it covers a sample, the arrays in memory, and the sizes and times of the files.
    """
    with _watching_files() as opened:
        dataset = reader.dataset(split)
    name, digest = f"the rows of {split}", hashlib.sha256(str(len(dataset)).encode())
    if reader.is_tensors(split) and all(map(_is_in_memory, dataset.tensors)):
        _add(digest, dataset.tensors)
        return {name: digest.hexdigest()[:16]}

    held = list(_leaves([dataset, reader.task]))  # now, since reading may fill a cache
    batches = (reader.read(request) for request in requests(split, len(dataset), BATCH_ROWS, reader.seed, 0))
    count = -(-len(dataset) // BATCH_ROWS)
    with _watching_files() as read:
        size = _add(digest, _leaves(next(batches)))
        is_small = len(dataset) <= MOST_ROWS and size * count <= MOST_BYTES
        for batch in islice(batches, count if is_small else min(SAMPLE_BATCHES, SAMPLE_BYTES // (size + 1))):
            _add(digest, _leaves(batch))
    if is_small:
        return {name: digest.hexdigest()[:16]}

    _add(digest, filter(_is_in_memory, held))
    named = {Path(x) for x in held if isinstance(x, str | Path) and os.path.isfile(x)}  # noqa: PTH113
    files = {path.resolve() for path in opened | read | named | _siblings(read)}
    stamps = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)
    stamped = hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
    return {name: digest.hexdigest()[:16], f"the sizes and times of the files of {split}": stamped}


def describe_weights(modules: Iterable[nn.Module]) -> Inputs:
    """Figures that follow every parameter and buffer, but not the last bits in which processors differ."""
    both = nn.ModuleList(modules)
    return {
        "the starting weights": _figures(x for x in both.parameters() if x.requires_grad),
        "the frozen weights": _figures(x for x in both.parameters() if not x.requires_grad),
        "the modules' buffers": _figures(both.buffers()),
    }


def _figures(tensors: Iterable[Tensor]) -> list[float]:
    """Sums the size and direction of each block of entries, so that a large tensor cannot drown a change."""
    generator = torch.Generator().manual_seed(0)
    axes = 2 * torch.rand(BLOCK_ENTRIES, 3, generator=generator, dtype=torch.float64) - 1
    total = axes.new_zeros(4)
    for part in (part for tensor in tensors for part in _dense_parts(tensor)):
        for block in part.split(BLOCK_ENTRIES):
            block = block.double().nan_to_num(0.5, 2, -2)
            size = block.norm(dim=0, keepdim=True) + 1e-3
            shares = 1 + torch.rand(4, generator=generator, dtype=torch.float64)
            total += shares * torch.cat([block @ axes[: len(block)] / size, size.log()])
    # Figures are compared by their ratio. On a circle away from 0, that sees a sum move by the same step.
    return (2 + torch.cat([total.sin(), total.cos()])).tolist()


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    """The tensor's contents as flat real tensors on the CPU."""
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        return [*_dense_parts(tensor.indices()), *_dense_parts(tensor.values())]
    return [(torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)]


def _add(digest: Any, leaves: Iterable[Any]) -> int:
    """Adds tensors, arrays, text and numbers to `digest`, and returns how many bytes they had."""
    size = 0
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            parts: list[Any] = [part.contiguous().view(torch.uint8).numpy() for part in _dense_parts(leaf)]
        else:
            parts = [leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode()]
        for part in parts:
            digest.update(part)
            size += len(part)
    return size


def _is_in_memory(leaf: Any) -> bool:
    """Whether `leaf` is a tensor or an array, and small enough to be read in full."""
    if isinstance(leaf, Tensor) and leaf.layout != torch.strided:
        return True
    return isinstance(leaf, Tensor | np.ndarray) and leaf.nbytes <= MOST_ARRAY_BYTES


def _leaves(root: Any) -> Iterator[Any]:
    """The tensors, arrays, text, paths and numbers within containers and objects, in a fixed order."""
    waiting, seen = [root], {}
    while waiting:
        item = waiting.pop()
        if isinstance(item, np.memmap):
            yield item.filename
        if isinstance(item, np.ndarray) and item.dtype == object:
            waiting += item.ravel().tolist()
        elif isinstance(item, Tensor | np.ndarray | str | bytes | Path | int | float):
            yield item
        elif id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType | logging.Logger):
            seen[id(item)] = item
            parts = item if isinstance(item, Mapping | tuple | list) else getattr(item, "__dict__", ())
            waiting += parts.values() if isinstance(parts, Mapping) else parts


def _siblings(files: set[Path]) -> set[Path]:
    """The files of the rows that were not sampled: those of the same kinds in the same folders."""
    if len(files) <= FEW_FILES:
        return set()
    kinds = {(path.parent, path.suffix) for path in files}
    beside = (path for folder in {folder for folder, _ in kinds} for path in folder.iterdir())
    return {path for path in beside if (path.parent, path.suffix) in kinds and path.is_file()}


_watchers: list[set[str]] = []


@contextmanager
def _watching_files() -> Iterator[set[Path]]:
    """Collects in a set the data files that Python opens to read, or that a library leaves open."""
    _install_audit_hook()
    process = psutil.Process()
    before, found = {file.path for file in process.open_files()}, set[Path]()
    _watchers.append(names := set[str]())
    try:
        yield found
    finally:
        _watchers.pop()
    names |= {file.path for file in process.open_files() if getattr(file, "mode", "r") == "r"} - before
    system = (sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib", "/proc/", "/sys/", "/etc/")
    paths = (Path(name).absolute() for name in names if not name.startswith(system))
    found |= {path for path in paths if path.suffix not in (".py", ".pyc") and path.is_file()}


@cache
def _install_audit_hook() -> None:
    """Hears of every file that is opened. Python cannot remove such a hook, so one serves all watchers."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if _watchers and event == "open" and not isinstance(arguments[0], int):
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_RDWR):
                _watchers[-1].add(os.fsdecode(path))

    sys.addaudithook(hear)
