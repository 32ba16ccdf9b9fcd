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
from ..internals.modules import own_parameters

_PRODUCTS = (torch.mul, torch.Tensor.mul, torch.Tensor.__mul__, torch.Tensor.__rmul__)
_LEFT_ALONE: tuple[Forward, ...] = (*_PRODUCTS, torch.topk, torch.Tensor.topk)
# Of the bridge's lists, the functions that models use and that other devices' autocast leaves alone.
IN_BF16 = frozenset(["batch_norm", "dropout", "group_norm", "layer_norm", "log_softmax", "mean", "mul", "softmax"])
IN_FP32 = frozenset(["div", "exp", "log", "logsumexp", "pow", "rsqrt", "softplus", "topk", "truediv"])


def _no_autocast(device_type: str) -> AbstractContextManager[object]:
    return torch.autocast(device_type, enabled=False)


class _AsOnOtherDevices(TorchFunctionMode):
    """Matrix products still run under autocast."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type

    def __torch_function__(
        self,
        function: Forward,
        types: tuple[type, ...],
        positional: tuple[object, ...] = (),
        keywords: Mapping[str, object] | None = None,
    ) -> object:
        if function not in _LEFT_ALONE:
            return function(*positional, **keywords or {})
        with _no_autocast(self.device_type):
            return function(*positional, **keywords or {})


def shield_from_autocast(model: nn.Module, device_type: str = "hpu") -> None:
    for module in model.modules():
        if replaced_forward(module) or isinstance(module, PreTrainedModel | GradientCheckpointingLayer):
            continue
        makes_angles = any("freq" in name for name, _ in module.named_buffers(recurse=False))
        if (isinstance(module, nn.Embedding) or makes_angles) and not any(module.children()):
            wrap_forward(module, partial(_inside, _no_autocast, device_type))
        elif _is_recurrent(module) or _scatters_top_scores(module):
            wrap_forward(module, partial(_inside, _AsOnOtherDevices, device_type))


def _is_recurrent(module: nn.Module) -> bool:
    """State-space layers and the delta rule have these names for their decay and their step."""
    return not {"A_log", "dt_bias"}.isdisjoint(own_parameters(module))


def _scatters_top_scores(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and {"topk", "scatter_"} <= set(code.co_names)


@cache  # so that the blocks of a kind share their compiled graphs
def _inside(context: Callable[[str], AbstractContextManager[object]], device_type: str, original: Forward) -> Forward:
    @wraps(original)
    def forward(module: nn.Module, /, *positional: object, **keywords: object) -> object:
        if not torch.is_autocast_enabled(device_type):
            return type(module).forward(module, *positional, **keywords)
        with context(device_type):
            return type(module).forward(module, *positional, **keywords)

    return forward
