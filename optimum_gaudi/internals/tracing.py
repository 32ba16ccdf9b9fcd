"""torch's compiler, its fake tensors, and its walk through nested values."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TypeVar

import torch
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch, _pytree

T = TypeVar("T")
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
TorchDispatchMode = _python_dispatch.TorchDispatchMode


def dynamo_settings(settings: Mapping[str, object]) -> AbstractContextManager[object]:
    return torch._dynamo.config.patch(dict(settings))


def compiling_backward_at_once() -> AbstractContextManager[object]:
    """Otherwise a backward graph is compiled in the middle of the backward pass, where a failure ends the run.

    It is not known yet whether that pass will keep its graph, so it must not reuse the saved tensors' memory.
    """
    config = import_module("torch._functorch.config")
    settings = {"force_non_lazy_backward_lowering": True, "donated_buffer": False}  # torch 2.9 lacks the first
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def compiling_seconds() -> float:
    """What `torch.compile` has taken so far in this process."""
    return import_module("torch._dynamo.utils").calculate_time_spent()["total_wall_time"]


def tensors_in(nested: object) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], nested: T) -> T:
    return _pytree.tree_map_only(torch.Tensor, change, nested)
