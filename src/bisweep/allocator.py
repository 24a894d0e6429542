"""Stops glibc from handing each step's large temporaries back to the system, to be faulted in again.

That can take a quarter of a step's time. Other allocators are unaffected by either means.
"""

import torch

_LARGEST_KEPT = 32 * 2**20

#: For a process that has not yet started.
ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(_LARGEST_KEPT), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def keep_freed_memory() -> None:
    """Make this process keep freed memory. Once glibc has freed such a block, it keeps twice that spare."""
    torch.empty(_LARGEST_KEPT - 2**20, dtype=torch.uint8)
