"""Recomputes a block under code that we do not know, which must not notice.

A loss may scale or disable an adapter, or freeze weights, for one of its calls of the model. By the backward pass the
settings are others, and a plain checkpoint would take its gradients from those. It may also read the key-value cache,
which stock's checkpoints leave empty.
"""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from functools import wraps
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from transformers import Cache, DynamicLayer, EncoderDecoderCache, PreTrainedConfig

from ..forwards import Forward
from ..internals.pretrained import Checkpoint
from ..overrides import override

_PLAIN = bool | int | float | str | np.generic | None
_LIBRARIES = ("torch.", "transformers.", "peft.")  # an FP8 engine's modules count their calls on purpose


class NewCaches:
    """Tells a block that only writes to a cache, so that its second run can go without one."""

    def __init__(self) -> None:
        self._writers: WeakKeyDictionary[Cache, set[nn.Module] | None] = WeakKeyDictionary()

    def only_written_by(self, block: nn.Module, cache: Cache) -> bool:
        if cache not in self._writers:
            self._writers[cache] = set() if _is_empty_and_plain(cache) else None
        if (writers := self._writers[cache]) is None or block in writers:
            return False
        writers.add(block)
        return True


def _is_empty_and_plain(cache: Cache) -> bool:
    """A layer with a recurrent state may compute differently without a cache."""
    if isinstance(cache, EncoderDecoderCache):
        return _is_empty_and_plain(cache.self_attention_cache) and _is_empty_and_plain(cache.cross_attention_cache)
    return all(isinstance(layer, DynamicLayer) and not layer.get_seq_length() for layer in cache.layers)


def checkpoint_with_settings(
    block: nn.Module, keywords: Mapping[str, object], checkpoint: Checkpoint, forward: Forward, *inputs: object
) -> object:
    """`keywords` are those that the first run gets back, after stock has taken them out of `forward`."""
    first_only, trained = dict(keywords), [(weight, weight.requires_grad) for weight in block.parameters()]
    settings = [
        (owner, name, copy.copy(value) if isinstance(value, list | dict) else value)
        for owner in _owners(block)
        for name, value in vars(owner).items()
        if _is_setting(name, value) and name != "gradient_checkpointing"
    ]

    @wraps(forward)
    def with_settings(*inputs: object) -> object:
        with ExitStack() as stack:
            for owner, name, value in settings:
                if not _is_same(vars(owner).get(name), value):
                    stack.enter_context(override(owner, name, value))
            for weight, was_trained in trained:
                if weight.is_leaf and weight.requires_grad != was_trained:
                    stack.callback(weight.requires_grad_, weight.requires_grad)
                    weight.requires_grad_(was_trained)
            stack.callback(first_only.clear)
            return forward(*inputs, **first_only)

    vars(with_settings)["keywords"] = getattr(forward, "keywords", {})  # Intel's engine goes by them
    return checkpoint(with_settings, *inputs)


def _owners(block: nn.Module) -> list[object]:
    modules = [module for module in block.modules() if type(module).__module__.startswith(_LIBRARIES)]
    configs = (vars(module).get("config") for module in modules)
    return [*modules, *{id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values()]


def _is_same(now: object, before: object) -> bool:
    """By identity, since a scale may be a tensor."""
    if isinstance(now, dict) and isinstance(before, dict):
        return now.keys() == before.keys() and all(now[key] is before[key] for key in now)
    return now == before if isinstance(before, list) else now is before


def _is_setting(name: str, value: object) -> bool:
    """PEFT keeps its own in lists and dicts. torch's tables of weights and of hooks have private names."""
    if isinstance(value, dict):
        kinds = _PLAIN if name.startswith("_") else _PLAIN | torch.Tensor
        return bool(value) and all(isinstance(item, kinds) for item in value.values())
    return all(isinstance(item, _PLAIN) for item in value) if isinstance(value, list) else isinstance(value, _PLAIN)
