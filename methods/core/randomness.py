"""Generators that follow from what they are for, so that a checkpoint has none to save."""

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
