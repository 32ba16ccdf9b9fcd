"""A copy of an optimizer that works on other weights.

Its constructor's arguments are gone, and `deepcopy` keeps only what torch's base class knows of, so the attributes are
copied one by one.
"""

import copy
from collections import deque
from collections.abc import Mapping
from types import MethodType
from typing import cast

import torch
from torch import nn
from torch.optim import Optimizer


def copy_optimizer(optimizer: Optimizer, weights: Mapping[torch.Tensor, torch.Tensor]) -> Optimizer:
    """`weights` has a stand-in for each parameter. State of a parameter's shape gets that of the stand-in."""
    done: dict[int, object] = {id(real): weight for real, weight in weights.items()}
    ids = {id(real): id(weight) for real, weight in weights.items()}  # for tables that are keyed by id
    like = {(type(real.detach()), real.shape): weight.detach() for real, weight in weights.items() if real.ndim}

    def copied(value: object) -> object:
        if id(value) in done:
            return done[id(value)]
        if isinstance(value, torch.Tensor):
            model = like.get((type(value), value.shape))
            return value.detach().clone() if model is None else model.abs().to(value.dtype)
        if isinstance(value, Optimizer):
            done[id(value)] = twin = object.__new__(type(value))
            for name, item in vars(value).items():
                if name != "step":  # a scheduler's wrapper, which would step the original
                    vars(twin)[name] = {} if name.endswith("hooks") else copied(item)
            return twin
        if isinstance(value, dict):
            done[id(value)] = table = copy.copy(value)
            table.clear()
            table.update({copied(key): copied(item) for key, item in value.items()})
            return table
        if isinstance(value, deque):
            return deque(map(copied, value), value.maxlen)
        if isinstance(value, list | tuple | set) and type(value) in (list, tuple, set):
            return done.setdefault(id(value), type(value)(map(copied, value)))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copied(value.__self__))
        if isinstance(value, int):
            return ids.get(value, value)
        try:
            return value if isinstance(value, nn.Module) else copy.copy(value)
        except TypeError:  # a lock, a file or a process group
            return value

    return cast(Optimizer, copied(optimizer))
