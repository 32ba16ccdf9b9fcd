"""The random generators from which data sets, samplers and collators draw."""

import random
from typing import Any

import numpy as np
import torch
from transformers import DataCollatorForLanguageModeling

RandomState = dict[str, Any]
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class HostRandom:
    """The global ones of Python, NumPy and torch, and those that the `owners` have as attributes."""

    def __init__(self, owners: list[object]) -> None:
        self.owners = owners

    def _own(self) -> dict[str, Any]:
        return {
            f"{index}.{name}": value
            for index, owner in enumerate(self.owners)
            for name, value in list(getattr(owner, "__dict__", {}).items())
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
        }

    def _all(self) -> dict[str, Any]:
        return {"python": random, "numpy": np.random, "torch": torch.default_generator} | self._own()

    def state(self) -> RandomState:
        return {key: _state(generator) for key, generator in self._all().items()}

    def set_state(self, state: RandomState) -> None:
        # This collator makes its generator at its first batch, so that may be needed now, or be too early.
        for index, owner in enumerate(self.owners):
            if isinstance(owner, DataCollatorForLanguageModeling) and owner.seed:
                if f"{index}.generator" in state:
                    owner.create_rng()
                else:
                    owner.generator = None
        for key, generator in self._all().items():
            if key in state:
                _set_state(generator, state[key])


def _state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.setstate(state) if hasattr(generator, "setstate") else generator.set_state(state)
