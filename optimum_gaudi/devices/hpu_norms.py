"""FusedRMSNorm, for the modules that are shown by numbers to compute just that."""

import inspect
from typing import cast

import torch
from torch import nn

from ..forwards import StandIn, replace_forward, replaced_forward, stand_in_of
from ..internals.modules import run_with_weights
from ..internals.zero import whole_shape
from .kernels import Function, Use


class _FusedNorm(StandIn):
    def __init__(self, module: nn.Module, kernel: Function, eps: float) -> None:
        self.module, self.kernel, self.eps, self.use = module, kernel, eps, Use("FusedRMSNorm")

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        weight = cast(torch.Tensor, self.module.weight)
        # The kernel takes one dtype. Under autocast, the product that follows would round to bf16 anyway.
        castable = torch.is_autocast_enabled("hpu") and weight.dtype != torch.float16
        if hidden_states.device.type != "hpu" or not (castable or hidden_states.dtype == weight.dtype):
            return self.original(hidden_states)
        self.use.ran = True
        return self.kernel.apply(hidden_states.to(weight.dtype), weight, self.eps)


def fuse_rms_norms(model: nn.Module, kernel: Function) -> list[Use]:
    free = (module for module in model.modules() if not replaced_forward(module) or stand_in_of(module))
    norms = [_FusedNorm(module, kernel, eps) for module in free if (eps := rms_norm_eps(module)) is not None]
    for norm in norms:
        replace_forward(norm)
    return [norm.use for norm in norms]


def rms_norm_eps(module: nn.Module) -> float | None:
    """The module's epsilon, if it computes exactly `weight * x / sqrt(mean(x**2) + eps)`."""
    weights = dict(module.named_parameters())
    if list(weights) != ["weight"] or any(module.children()) or len(shape := whole_shape(weights["weight"])) != 1:
        return None
    if len(inspect.signature(type(module).forward).parameters) != 2:  # such as a gate
        return None
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator)
    # One row is so small that epsilon decides its result.
    inputs = (torch.randn(1, 3, shape[0], generator=generator) + 0.5) * torch.tensor([[1e-4], [1.0], [50.0]])
    output = run_with_weights(module, inputs, weight=weight)
    if output is None or output.shape != inputs.shape:
        return None
    for eps in (value for value in vars(module).values() if isinstance(value, float)):
        if torch.allclose(output, nn.functional.rms_norm(inputs, shape, weight, eps), rtol=1e-5, atol=1e-9):
            return eps
    return None
