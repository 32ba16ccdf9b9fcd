"""A copy of a model's structure that shares no state with it, and has no weights, hooks or replaced forwards."""

import copy
from collections import OrderedDict
from contextlib import suppress
from types import MethodType
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedConfig

from ..batching.known import foreign_origin
from ..generators import is_generator
from ..internals.modules import forget_takeovers
from ..internals.zero import whole_shape


def twin_of(model: nn.Module) -> nn.Module:
    """Its parameters are on the meta device. Its other tensors are zeros that take no memory."""
    return cast(nn.Module, _copied(model, {}))


def _copied(value: object, done: dict[int, object]) -> object:
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, nn.Module | PreTrainedConfig):
        done[id(value)] = twin = object.__new__(type(value))
        vars(twin).update({name: _copied(inner, done) for name, inner in vars(value).items()})
        if isinstance(twin, nn.Module):
            forget_takeovers(twin)
        return twin
    if isinstance(value, torch.Tensor) and not (value.is_quantized or value.is_nested):
        return done.setdefault(id(value), _empty_like(value))
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, _copied(value.__self__, done))
    if isinstance(value, dict) and type(value) in (dict, OrderedDict):
        done[id(value)] = table = type(value)()  # first, since it may hold itself
        table.update({key: _copied(inner, done) for key, inner in value.items()})
        return table
    if type(value) is list:
        done[id(value)] = items = list[object]()
        items.extend(_copied(inner, done) for inner in value)
        return items
    if type(value) is tuple:
        return tuple(_copied(inner, done) for inner in value)
    if is_generator(value):
        return done.setdefault(id(value), copy.deepcopy(value))
    # Such as a script's counter or schedule. The end of a copy with `__del__` could close what the two share.
    if isinstance(value, set) or (foreign_origin(value) and not hasattr(value, "__del__")):
        with suppress(Exception):  # such as a lock
            return done.setdefault(id(value), copy.copy(value))
    return value


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    shape = () if nn.parameter.is_lazy(tensor) else whole_shape(tensor)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(torch.empty(shape, dtype=tensor.dtype, device="meta"), tensor.requires_grad)
    return torch.zeros((), dtype=tensor.dtype).expand(shape)
