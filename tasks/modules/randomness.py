"""Keys: what makes dropout, augmentation and initialisation repeatable."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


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
