"""Products with weights that are stored in FP8. None of them keeps a widened weight for the backward pass.

In FP8, each token's row gets a scale of its own, from its present values. So there is no state to measure or save,
a reference pass rounds as the trained one does, and a token's result does not depend on the rest of its batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from ..experts import runner_of, stack_names
from ..forwards import StandIn
from ..structure import base_layer
from ..tensors import compute_dtype
from .experts import Projection, mix
from .stored import E4M3, as_before, operands, record_of, scale_for, widen

Gemm = Callable[[torch.Tensor, torch.Tensor, bool, torch.dtype], torch.Tensor]  # as `emulated_gemm`


def emulated_gemm(left: torch.Tensor, right: torch.Tensor, transposed: bool, dtype: torch.dtype) -> torch.Tensor:
    """`left @ right` of two E4M3 matrices, or `left @ right.T` if `transposed`."""
    return (left.float() @ (right.T if transposed else right).float()).to(dtype)


@dataclass(eq=False)
class StoredProducts:
    """Shared by all of a model's stored weights."""

    limit: float
    gemm: Gemm | None  # None if they are always widened
    active: bool = False  # whether FP8 is on at present

    def linear(
        self,
        inputs: torch.Tensor,
        codes: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None,
        transposed: bool,
    ) -> torch.Tensor:
        """`transposed` says that the weight is [out, in], as that of `nn.Linear` is."""
        dtype, gemm = compute_dtype(inputs), self.gemm if self.active and inputs.numel() else None
        rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
        output = _Product.apply(rows, codes, scale, transposed, gemm, self.limit)
        output = output if bias is None else output + bias.to(dtype)
        return output.view(*inputs.shape[:-1], output.shape[-1])


def _multiply(
    rows: torch.Tensor, codes: torch.Tensor, scale: torch.Tensor, transposed: bool, gemm: Gemm | None, limit: float
) -> torch.Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        if gemm is None:
            weight = widen(codes, scale, rows.dtype)
            return rows @ (weight.T if transposed else weight)
        own = scale_for(rows.abs().amax(-1, keepdim=True), limit)
        dtype = torch.bfloat16 if rows.dtype == torch.bfloat16 else torch.float32  # unscaled sums overflow fp16
        product = gemm((rows / own).to(E4M3), codes, transposed, dtype)
        return (product * (own * scale).to(dtype)).to(rows.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        rows: torch.Tensor,
        codes: torch.Tensor,
        scale: torch.Tensor,
        transposed: bool,
        gemm: Gemm | None,
        limit: float,
    ) -> torch.Tensor:
        ctx.save_for_backward(codes, scale)
        ctx.way_back = not transposed, gemm, limit  # type: ignore[attr-defined]
        return _multiply(rows, codes, scale, transposed, gemm, limit)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _multiply(gradient, *ctx.saved_tensors, *ctx.way_back), *[None] * 5  # type: ignore[attr-defined]


class StoredLinear(StandIn):
    module: nn.Linear | Conv1D

    def __init__(self, module: nn.Linear | Conv1D, products: StoredProducts) -> None:
        self.module, self.products = module, products

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if hasattr(self.module, "weight_fp8"):  # until an adapter is merged into it
            transposed = not isinstance(self.module, Conv1D)
            return self.products.linear(inputs, *operands(self.module, "weight"), self.module.bias, transposed)
        return self.original(inputs)


class StoredExperts:
    """Runs the experts of a mixture on their bytes while FP8 is on."""

    def __init__(self, module: nn.Module, products: StoredProducts) -> None:
        self.module, self.products = module, products

    def __call__(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor | None:
        if not self.takes(hidden):
            return None
        up, down = (self._projections(*names) for names in stack_names(self.module))
        return mix(self.module, up, down, hidden, chosen, weights)

    def takes(self, hidden: torch.Tensor) -> bool:
        return self.products.active and self.products.gemm is not None and bool(record_of(self.module) and len(hidden))

    def _projections(self, weight: str, bias: str) -> list[Projection]:
        codes, scales = operands(self.module, weight)
        biases = getattr(self.module, bias).unbind() if self.module.has_bias else [None] * len(codes)
        linear = partial(self.products.linear, transposed=not self.module.is_transposed)
        return [partial(linear, codes=c, scale=s, bias=b) for c, s, b in zip(codes, scales, biases, strict=True)]


@torch.compiler.disable
def run_stored_experts(holder: nn.Module, hidden_states: torch.Tensor, *inputs: object, **keywords: object) -> object:
    """The `forward` of a set of experts, or of PEFT's wrapper around one, which adds its adapter to a Parameter.

    The stacks are widened for the length of the call, and again for a recompute in the backward pass.
    """
    forward, in_fp8 = partial(type(holder).forward, holder), runner_of(holder, "fp8")
    if not record_of(base_layer(holder)) or (isinstance(in_fp8, StoredExperts) and in_fp8.takes(hidden_states)):
        return forward(hidden_states, *inputs, **keywords)

    def widened(*inputs: object) -> object:
        with as_before(base_layer(holder)):
            return forward(*inputs, **keywords)

    return checkpoint(widened, hidden_states, *inputs, use_reentrant=False)
