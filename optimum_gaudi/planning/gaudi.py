"""Has a twin on the CPU keep for its backward pass what it would keep on a Gaudi card."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..devices.hpu_attention import Attention, install_attention
from ..devices.hpu_autocast import IN_BF16, IN_FP32, shield_from_autocast
from ..devices.hpu_experts import fusable_experts
from ..devices.hpu_norms import rms_norm_eps
from ..experts import set_runner, stacks
from ..forwards import Forward, redirect_forward
from ..fp8.emulation import EmulatedKernel, Emulation
from ..fp8.engine import Kernel
from ..settings import DeviceSettings
from ..tensors import compute_dtype
from .counting import holding, stand_in

_no_autocast = partial(torch.autocast, "cpu", enabled=False)


class GaudiAutocast(TorchFunctionMode):
    """Adds Gaudi's lists to the CPU's autocast."""

    def __torch_function__(
        self,
        function: Forward,
        types: tuple[type, ...],
        positional: tuple[object, ...] = (),
        keywords: Mapping[str, object] | None = None,
    ) -> object:
        name = function.__name__.removeprefix("__r").removeprefix("__").removesuffix("__")
        if not torch.is_autocast_enabled("cpu") or name not in IN_BF16 | IN_FP32:
            return function(*positional, **keywords or {})
        dtype = torch.float32 if name in IN_FP32 else torch.get_autocast_dtype("cpu")
        cast_ones = 1 if name.endswith("norm") else len(positional)
        inputs = [v.to(dtype) if torch.is_tensor(v) and v.is_floating_point() else v for v in positional[:cast_ones]]
        return function(*inputs, *positional[cast_ones:], **keywords or {})


def install_kernels(twin: nn.Module, settings: DeviceSettings) -> None:
    """As `Hpu.install_kernels`. Norms and rotary embeddings run unfused, which may take more memory than on a card."""
    shield_from_autocast(twin, "cpu")
    if not settings.use_fused_kernels:
        return
    if settings.attn_implementation not in ("sdpa", "eager"):
        attention = Attention(_FusedSdpa(), settings)
        attention.name, attention.device_type = "gaudi_traced", "cpu"  # a trainer's own stays registered
        install_attention(twin, attention, insist=settings.attn_implementation is not None)
    for module in twin.modules():
        if rms_norm_eps(module) is not None:
            redirect_forward(module, _fused_norm)
    for module in fusable_experts(twin):
        set_runner(module, "fused", partial(_fused_experts, module))


class _FusedSdpa:
    def apply(self, *arguments: object) -> torch.Tensor:
        """In its recompute mode the kernel keeps no square, with dropout too."""
        query, key, value, mask = cast(tuple[torch.Tensor, ...], arguments[:4])
        with _no_autocast():
            output = nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return output if arguments[8] else holding(output, query.new_empty(*query.shape[:3], key.shape[2]))


def _fused_norm(module: nn.Module, hidden_states: torch.Tensor) -> torch.Tensor:
    with _no_autocast():
        return type(module).forward(module, hidden_states.to(module.get_parameter("weight").dtype))


def _fused_experts(
    module: nn.Module, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """The kernel keeps its inputs only. Its backward pass is taken to hold each routed token's projections twice."""
    dtype = compute_dtype(hidden)
    up, down = (stack.weight.to(dtype).unbind() for stack in stacks(module))
    projected, inner = (matrix[0].numel() // hidden.shape[-1] for matrix in (up, down))
    rows, held = hidden.to(dtype), list[torch.Tensor]()

    def recompute() -> None:
        held.append(rows.new_empty(2, chosen.numel(), projected + inner + rows.shape[-1]))
        held.clear()

    return stand_in([rows], [rows, weights.to(dtype), *up, *down], recompute)[0].to(hidden.dtype)


class KeepingWeights(Emulation):
    """Unless it is told to minimize memory, Intel's engine keeps an FP8 copy of each weight for the backward pass."""

    def _new_kernel(self, in_features: int, out_features: int, bias: bool) -> Kernel:
        return _KeepingWeight(self)


class _KeepingWeight(EmulatedKernel):
    def __call__(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return holding(super().__call__(inputs, weight, bias), torch.empty_like(weight, dtype=torch.uint8))
