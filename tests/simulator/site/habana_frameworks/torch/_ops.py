"""`torch.ops.hpu`. The schema is from habana_eager/eager_custom_op_register.cpp of the bridge."""

import os

import torch
from hpusim import traced  # noqa: F401  (defines hpusim::note)

ACTIVATIONS = {"silu": torch.nn.functional.silu, "gelu": torch.nn.functional.gelu, "relu": torch.relu}

torch.library.define(
    "hpu::mixture_of_experts.fused_weights",
    "(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, Tensor[] w3,"
    " bool permuted_weights, str activation, int experts_min, int experts_max, *, bool? recomp=True) -> Tensor",
)


class _Recomputed(torch.autograd.Function):
    """Keeps the function's inputs and nothing else."""

    @staticmethod
    def forward(ctx, function, *inputs):
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        needed = ctx.needs_input_grad[1:]
        inputs = [tensor.detach().requires_grad_(on) for tensor, on in zip(ctx.saved_tensors, needed, strict=True)]
        with torch.enable_grad(), torch.autocast("hpu", enabled=False):
            found = iter(torch.autograd.grad(ctx.function(*inputs), [t for t in inputs if t.requires_grad], gradient))
        return None, *(next(found) if on else None for on in needed)


@torch.library.impl("hpu::mixture_of_experts.fused_weights", "CompositeImplicitAutograd")
def _mixture_of_experts(hidden, table, weights, w12, w3, permuted_weights, activation, first, last, *, recomp=True):
    """Every expert runs on every token here, which needs no look at the routing, as the kernel needs none."""
    assert hidden.device.type == "hpu" and hidden.dim() == 2, "It takes hpu tensors of shape [tokens, size]"
    assert len({tensor.dtype for tensor in (hidden, weights, *w12, *w3)}) == 1, "All values need one dtype"
    assert len(w12) == len(w3) == last - first + 1, "experts_max is the last expert, not their number"
    hidden = torch.ops.hpusim.note(hidden, "mixture_of_experts", repr({"activation": activation}))

    def run_expert(hidden, share, up, down):
        gate, value = (hidden @ up).chunk(2, -1)
        return (ACTIVATIONS[activation](gate) * value) @ down * share

    with torch.autocast("hpu", enabled=False):
        total = torch.zeros_like(hidden, dtype=torch.float32)
        for expert, matrices in enumerate(zip(w12, w3, strict=True), first):
            up, down = (matrix.T if permuted_weights else matrix for matrix in matrices)
            inputs = hidden, (weights * (table == expert)).sum(1, keepdim=True), up, down
            total = total + (_Recomputed.apply(run_expert, *inputs) if recomp else run_expert(*inputs))
        return total.to(hidden.dtype)


torch.library.define(
    "hpu::fp8_gemm_v2",
    "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype) -> Tensor",
)


@torch.library.impl("hpu::fp8_gemm_v2", "CompositeImplicitAutograd")
def _fp8_gemm(left, transpose_left, right, transpose_right, added, dtype):
    """Without the optional scales and bias. A Gaudi2 has infinity and NaN where torch has the values above 240."""
    assert left.device.type == right.device.type == "hpu" and added is None, "It takes hpu tensors"
    assert left.dtype == right.dtype and left.element_size() == 1, "Both matrices need one FP8 format"
    assert dtype in (torch.float32, torch.bfloat16), "The result is fp32 or bf16"
    limit = 448 if os.environ.get("HPUSIM_DEVICE_NAME") == "GAUDI3" else 240
    left, right = (torch.where(m.float().abs() <= limit, m.float(), torch.nan) for m in (left, right))
    left = torch.ops.hpusim.note(left, "fp8_gemm_v2", "{}")
    with torch.autocast("hpu", enabled=False):
        return ((left.T if transpose_left else left) @ (right.T if transpose_right else right)).to(dtype)
