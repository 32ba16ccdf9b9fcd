"""DeepSpeed's ops, and what ZeRO-3 keeps on weights and modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name

import torch
from torch import nn

from .names import check_names


def is_zero3_parameter(weight: torch.Tensor) -> bool:
    return hasattr(weight, "ds_id")


@contextmanager
def in_use_under_zero3(weights: list[torch.Tensor]) -> Iterator[None]:
    """ZeRO-3 frees a weight once no module uses it, so this poses as one that does. No other may be using them."""
    users = [vars(weight)["ds_active_sub_modules"] for weight in weights]
    for modules in users:
        modules.add(-1)
    try:
        yield
    finally:
        for modules in users:
            modules.clear()  # a module that borrows a weight stays listed until its backward pass


def forget_zero3_engine(model: nn.Module) -> None:
    """Otherwise the next engine's backward passes would ask the last one for their weights."""
    for module in model.modules():
        for name in ("pre_bwd_fn", "post_bwd_fn"):
            vars(module).pop(name, None)


def disable_deepspeed_op(name: str) -> None:
    check_names({"deepspeed.ops": "__compatible_ops__"})
    resolve_name("deepspeed.ops:__compatible_ops__")[name] = False


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    """ZeRO-3 empties its parameters and keeps their shape aside."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))
