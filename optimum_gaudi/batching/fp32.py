"""Runs a 16-bit model in fp32 for a check by numbers, widening one weight at a time."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from accelerate.utils import recursively_apply
from torch import nn

_NARROW = (torch.bfloat16, torch.float16)
_ROWS_AT_ONCE = 8192  # of a weight, so that an output head is never held in fp32


class InFp32(torch.Tensor):
    """Whatever is computed from such a tensor is computed in fp32, and is one too.

    A sharding engine's own work on the weights involves none, so it is not disturbed.
    """

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: tuple[type, ...],
        positional: tuple[object, ...] = (),
        keywords: Mapping[str, object] | None = None,
    ) -> object:
        run = super().__torch_function__
        if getattr(function, "namespace", None) == "bitsandbytes":  # its packed weights only look like bf16
            return run(function, types, positional, keywords)
        if function is nn.functional.embedding:
            return run(function, types, positional, keywords).float()
        if function is nn.functional.linear and not keywords and _is_narrow(positional[1]):
            inputs, *weights = (cast(torch.Tensor, value) for value in positional if value is not None)
            parts = zip(*(weight.split(_ROWS_AT_ONCE) for weight in weights), strict=True)
            return torch.cat([run(function, types, (inputs, *_widen(part))) for part in parts], -1)
        name = getattr(function, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        widened = (*positional[:in_place], *_widen(positional[in_place:]))
        return run(function, types, widened, _widen(keywords or {}))


def _is_narrow(value: object) -> bool:
    is_plain_tensor = isinstance(value, torch.Tensor) and not isinstance(value, InFp32)
    dtype = cast(torch.Tensor, value).dtype if is_plain_tensor else value
    return isinstance(dtype, torch.dtype) and dtype in _NARROW


def _widen(values: tuple[object, ...] | Mapping[str, object]) -> tuple[torch.Tensor, ...]:
    def widened(value: torch.Tensor | torch.dtype) -> torch.Tensor | torch.dtype:
        return torch.float32 if isinstance(value, torch.dtype) else value.float()

    return recursively_apply(widened, values, test_type=_is_narrow)


def in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.float() if tensor.is_floating_point() else tensor).as_subclass(InFp32)
