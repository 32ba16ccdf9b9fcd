"""Reads a call of a model's `forward` without waiting for the device."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import cast

import torch
from torch import nn

from ..internals.modules import tensor_version
from .buckets import Batch

Call = dict[str, object]  # by keyword


class UnsuitableError(Exception):
    """Why one call cannot get a shortcut."""


@cache
def parameter_names(forward: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def by_keyword(module: nn.Module, positional: tuple[object, ...], keywords: Call) -> Call:
    return dict(zip(parameter_names(type(module).forward), positional, strict=False)) | keywords


def setting(module: nn.Module, call: Call, name: str) -> object:
    """A flag of transformers' models, which the config sets unless the call does."""
    return getattr(getattr(module, "config", None), name, None) if call.get(name) is None else call[name]


def tensors_of(call: Call, inputs: Collection[str], flags: Collection[str] = ()) -> Batch:
    """The call's tensors, if it passes nothing but these `inputs` and `flags`, and what changes no output."""

    def is_neutral(name: str, value: object) -> bool:
        off = (name == "use_cache" or name.startswith("output_") or name == "logits_to_keep") and value in (False, 0)
        return off or (name == "return_dict" and value is True)

    tensors = {name: value for name, value in call.items() if name in inputs and isinstance(value, torch.Tensor)}
    for name, value in call.items():
        passes = value is None or name in tensors or name in flags or name == "num_items_in_batch"
        if not passes and not (isinstance(value, int) and is_neutral(name, value)):
            raise UnsuitableError(f"the model is called with {name}")
    return tensors


class HostCopies:
    """One batch as it was on the host, so that a call that gets its tensors unchanged can be planned there."""

    def __init__(self, on_host: Batch, on_device: object, may_wait: bool = False) -> None:
        """With `may_wait`, any other tensor is fetched from the device. That suits a step that waits for it anyway."""
        self.may_wait = may_wait
        self._fetched: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}  # each original keeps its id
        moved = on_device if isinstance(on_device, Mapping) else {}
        self.batch = {key: value for key, value in on_host.items() if isinstance(value, torch.Tensor)}
        self._moved = {key: (moved[key], tensor_version(moved[key])) for key in self.batch}

    def name_of(self, tensor: torch.Tensor) -> str | None:
        same = (key for key, (moved, at) in self._moved.items() if moved is tensor and at == tensor_version(tensor))
        return next(same, None)

    def read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        known = tensor if tensor.is_cpu else self.batch.get(cast(str, self.name_of(tensor)))
        if known is not None or not self.may_wait:
            return known
        if (key := (id(tensor), tensor_version(tensor))) not in self._fetched:
            self._fetched[key] = tensor, tensor.cpu()
        return self._fetched[key][1]
