"""The random generators from which data sets, samplers and collators draw."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from transformers import DataCollatorForLanguageModeling

from ..context.group import Group
from ..generators import is_generator

RandomState = dict[str, Any]
# The attributes through which loaders, samplers and data sets hold each other.
_PARTS = "base_dataloader batch_sampler sampler dataset datasets transform transforms data_collator"


class HostRandom:
    """The global ones of Python, NumPy and torch, and those that the `owners` or their parts have as attributes."""

    def __init__(self, **owners: object) -> None:
        self.owners = dict(_with_generators(owners, set()))

    def _own(self) -> dict[str, Any]:
        return {
            f"{path}.{name} {type(value).__name__}": value
            for path, owner in self.owners.items()
            for name, value in list(vars(owner).items())
            if is_generator(value)
        }

    def _all(self) -> dict[str, Any]:
        return {"python": random, "numpy": np.random, "torch": torch.default_generator} | self._own()

    def state(self) -> RandomState:
        return {key: _state(generator) for key, generator in self._all().items()}

    def follow_first(self, group: Group | None) -> None:
        """Ranks that share rows must draw the same batch, although a callback may have drawn on one of them alone."""
        if group:
            self.set_state(group.all_gather_object(self.state())[0])

    def set_state(self, state: RandomState) -> None:
        # This collator makes its generator at its first batch, so that may be needed now, or be too early.
        for path, owner in self.owners.items():
            if isinstance(owner, DataCollatorForLanguageModeling) and owner.seed:
                if f"{path}.generator Generator" in state:
                    owner.create_rng()
                else:
                    owner.generator = None
        for key, generator in self._all().items():
            if key in state:
                _set_state(generator, state[key])


def _with_generators(owners: Mapping[str, object], seen: set[int]) -> Iterator[tuple[str, object]]:
    for path, owner in owners.items():
        if isinstance(owner, list | tuple) and path.endswith("s"):  # of parts, not of examples
            yield from _with_generators({f"{path}.{index}": part for index, part in enumerate(owner)}, seen)
        elif id(owner) not in seen and hasattr(owner, "__dict__"):
            seen.add(id(owner))
            attributes = vars(owner)
            if "generator" in attributes or any(map(is_generator, attributes.values())):
                yield path, owner
            yield from _with_generators({f"{path}.{name}": attributes.get(name) for name in _PARTS.split()}, seen)


def _state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.setstate(state) if hasattr(generator, "setstate") else generator.set_state(state)
