"""Generators that follow from what they are for, so that a checkpoint has none to save."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def generator_for(purpose: str, *numbers: int) -> torch.Generator:
    entropy = [*purpose.encode(), *(number % 2**32 for number in numbers)]
    return _generator(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def generator_for_step(seed: int, step: int) -> torch.Generator:
    """The generator of one step. Every minibatch step makes one, so its seed is mixed more cheaply."""
    return _generator(seed * 2_654_435_761 + step)


def _generator(seed: int) -> torch.Generator:
    # The CPU generator reads only the low 32 bits of its seed.
    return torch.Generator().manual_seed(seed % 2**32)


class RandomState:
    """Where a generator stands, and torch's global ones, from which a user's dropout draws."""

    def __init__(self, generator: torch.Generator, like: torch.Tensor) -> None:
        self._own, self._cpu = generator.get_state(), torch.get_rng_state()
        self._gpus = {like.device: torch.cuda.get_rng_state(like.device)} if like.is_cuda else {}

    @contextmanager
    def restored(self) -> Iterator[torch.Generator]:
        """Goes back there for a while, and gives a copy of the generator."""
        with torch.random.fork_rng(devices=list(self._gpus)):
            torch.set_rng_state(self._cpu)
            for device, state in self._gpus.items():
                torch.cuda.set_rng_state(state, device)
            yield torch.Generator().set_state(self._own)
