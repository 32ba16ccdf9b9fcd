"""Keeps Gaudi's autocast away from the modules that it breaks, where it differs from every other device's.

It runs `embedding` in fp32, which copies the whole table at each call and widens all that follows. It runs `mul` in
bf16, in which a rotary embedding's positions are exact only up to 256, and in which a recurrence loses the fp32 that it
asks for. It runs `topk` in fp32, whose values a router then cannot scatter into its logits' dtype.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial, wraps

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..forwards import Forward, replaced_forward, wrap_forward
from ..internals import own_parameters

_PRODUCTS = (torch.mul, torch.Tensor.mul, torch.Tensor.__mul__, torch.Tensor.__rmul__)
_LEFT_ALONE: tuple[Forward, ...] = (*_PRODUCTS, torch.topk, torch.Tensor.topk)
_no_autocast = partial(torch.autocast, "hpu", enabled=False)


class _AsOnOtherDevices(TorchFunctionMode):
    """Matrix products still run under autocast."""

    def __torch_function__(
        self,
        function: Forward,
        types: tuple[type, ...],
        positional: tuple[object, ...] = (),
        keywords: Mapping[str, object] | None = None,
    ) -> object:
        if function not in _LEFT_ALONE:
            return function(*positional, **keywords or {})
        with torch.autocast("hpu", enabled=False):
            return function(*positional, **keywords or {})


def shield_from_autocast(model: nn.Module) -> None:
    for module in model.modules():
        if replaced_forward(module) or isinstance(module, PreTrainedModel | GradientCheckpointingLayer):
            continue
        makes_angles = any("freq" in name for name, _ in module.named_buffers(recurse=False))
        if (isinstance(module, nn.Embedding) or makes_angles) and not any(module.children()):
            wrap_forward(module, partial(_inside, _no_autocast))
        elif _is_recurrent(module) or _scatters_top_scores(module):
            wrap_forward(module, partial(_inside, _AsOnOtherDevices))


def _is_recurrent(module: nn.Module) -> bool:
    """State-space layers and the delta rule have these names for their decay and their step."""
    return not {"A_log", "dt_bias"}.isdisjoint(own_parameters(module))


def _scatters_top_scores(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and {"topk", "scatter_"} <= set(code.co_names)


@cache  # so that the blocks of a kind share their compiled graphs
def _inside(context: Callable[[], AbstractContextManager[object]], original: Forward) -> Forward:
    @wraps(original)
    def forward(module: nn.Module, /, *positional: object, **keywords: object) -> object:
        if not torch.is_autocast_enabled("hpu"):
            return type(module).forward(module, *positional, **keywords)
        with context():
            return type(module).forward(module, *positional, **keywords)

    return forward
