"""The random generators from which data sets, samplers and collators draw."""

import random
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class HostRandom:
    """The global ones of Python, NumPy and torch, and those that the `owners` have as attributes."""

    def __init__(self, owners: list[object]) -> None:
        self.owners = [getattr(owner, "__dict__", {}) for owner in owners]

    def _own(self) -> dict[str, Any]:
        return {
            f"{index}.{name}": value
            for index, attributes in enumerate(self.owners)
            for name, value in list(attributes.items())
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
        }

    def _all(self) -> dict[str, Any]:
        return {"python": random, "numpy": np.random, "torch": torch.default_generator} | self._own()

    def state(self) -> RandomState:
        return {key: _state(generator) for key, generator in self._all().items()}

    def set_state(self, state: RandomState) -> None:
        # transformers' collators make their generator at the first batch, so it may be needed now, or be too early.
        for key in state.keys() ^ self._all().keys():
            index, _, name = key.partition(".")
            if name == "generator" and name in (attributes := self.owners[int(index)]):
                new = torch.Generator() if torch.is_tensor(state.get(key)) else np.random.default_rng()
                attributes[name] = new if key in state else None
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
