"""The generators of random numbers, which a trial or a trace must leave as it found them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def is_generator(value: object) -> bool:
    """Whether it is one that has a state."""
    kinds = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def state_beside_torch() -> tuple[object, ...]:
    """That of Python's and NumPy's global generators, in a form that can be compared."""
    return random.getstate(), *(np.asarray(part).tobytes() for part in np.random.get_state())


@contextmanager
def keeping_random_state(device: torch.device | None = None) -> Iterator[None]:
    """That of the global generators of Python, NumPy, torch and the device. SpecAugment draws from NumPy's."""
    sources = [torch] if device is None or device.type == "cpu" else [torch, torch.get_device_module(device)]
    python, numpy, states = random.getstate(), np.random.get_state(), [source.get_rng_state() for source in sources]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for source, state in zip(sources, states, strict=True):
            source.set_rng_state(state)
