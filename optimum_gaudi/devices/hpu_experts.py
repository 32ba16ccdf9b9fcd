"""Intel's fused mixture of experts. It routes on the card, so it needs no host read and has the batch's shape."""

from collections.abc import Callable

import torch
from torch import nn

from ..experts import find_experts, set_runner, stacks, stock_name
from ..internals.pretrained import activate, post_expert_norm
from ..messages import warn_rank_zero
from ..tensors import compute_dtype
from .hpu_checks import check_experts
from .hpu_kernels import checked_kernel, fused_experts_op
from .kernels import Use

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "relu": torch.relu,
}


class _FusedExperts:
    def __init__(self, module: nn.Module, activation: str) -> None:
        self.module, self.activation, self.use = module, activation, Use("fused experts")

    def __call__(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor | None:
        if hidden.device.type != "hpu" or not len(hidden):
            return None
        dtype = compute_dtype(hidden)  # autocast does not cover the kernel
        up, down = (list(stack.weight.to(dtype).unbind()) for stack in stacks(self.module))
        self.use.ran = True
        return fused_experts_op()(
            hidden_states=hidden.to(dtype),
            expert_routing_table=chosen.long(),
            router_weights=weights.to(dtype),
            w12=up,
            w3=down,
            permuted_weights=not self.module.is_transposed,
            activation=self.activation,
            experts_min=0,
            experts_max=len(up) - 1,
        ).to(hidden.dtype)


def fuse_experts(model: nn.Module) -> list[Use]:
    """All ranks must call this."""
    fused = [_FusedExperts(module, activation) for module, activation in fusable_experts(model).items()]
    if len(fused) < len(_left_to_us(model)):
        warn_rank_zero(
            "Intel's fused experts take only gated SiLU, GELU or ReLU with no bias, limit or norm. This model's run "
            "on torch's grouped product, which waits for the routing in each layer."
        )
    forms = {(runner.activation, not runner.module.is_transposed) for runner in fused}
    if not fused or checked_kernel("mixture_of_experts", check_experts(forms)) is None:
        return []
    for runner in fused:
        set_runner(runner.module, "fused", runner)
    return [runner.use for runner in fused]


def fusable_experts(model: nn.Module) -> dict[nn.Module, str]:
    """With the kernel's name for their activation."""
    return {module: activation for module in _left_to_us(model) if (activation := _activation(module))}


def _left_to_us(model: nn.Module) -> list[nn.Module]:
    """The experts for which the script has not chosen an implementation."""
    return [module for module in find_experts(model).values() if stock_name(module) in ("auto", "grouped_mm")]


def _activation(module: nn.Module) -> str | None:
    """The kernel's name for what lies between the two projections, if it has one."""
    if not module.has_gate or module.has_bias or post_expert_norm(module) or any(map(_has_weights, module.children())):
        return None
    # The large values would meet any limit.
    projected = torch.randn(3, 16, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1.0], [3.0], [1e4]])
    gate, value = projected.chunk(2, -1)
    try:
        output = activate(module, projected)
    except RuntimeError:  # it has weights of its own
        return None
    matches = (name for name, f in _ACTIVATIONS.items() if torch.allclose(output, f(gate) * value, atol=1e-6))
    return next(matches, None) if output.shape == gate.shape else None


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())
