"""The trials of Intel's fused kernels: the trainer's start-up checks, and the cases too slow or rare for those."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from unittest import SkipTest

import torch
from torch import nn
from torch.nn import functional

from ..devices.hpu_checks import (
    BF16,
    CHECKS,
    HPU,
    adamw,
    agree,
    attention,
    check_fp8_gemm,
    expect,
    experts,
    rotary,
    widening,
)
from ..devices.hpu_kernels import fp8_gemm
from ..devices.kernels import Function
from ..fp8.recipe import E4M3_LIMITS
from . import bridge


def _sdpa() -> Function:
    return bridge.optional("hpex.kernels", "FusedSDPA")


def _experts_op() -> Callable[..., torch.Tensor]:
    try:
        return torch.ops.hpu.mixture_of_experts.fused_weights
    except AttributeError as error:
        raise SkipTest(f"this release has no mixture_of_experts.fused_weights ({error})") from error


def as_at_start_up(module: str, name: str) -> None:
    CHECKS[name](bridge.optional(module, name))


def sdpa(*causal: bool, key_heads: int = 4, backward: bool = True, one_projection: bool = False) -> None:
    with torch.set_grad_enabled(backward):
        for each in causal:
            for recompute in (False, True):
                attention(_sdpa(), each, key_heads, recompute=recompute, one_projection=one_projection)


def compiled_kernels() -> None:
    """Inside a graph, as the trainer runs them by default."""
    bridge.skip_unless_mode("eager")

    def graph(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def call(*positional: object, **keywords: object) -> torch.Tensor:
            return function(*positional, **keywords)

        return torch.compile(call, backend="hpu_backend", dynamic=False, fullgraph=True)

    modules = {"FusedSDPA": "kernels", "FusedRMSNorm": "normalization", "RotaryPosEmbeddingHelperV2": "kernels"}
    for name, module in modules.items():
        CHECKS[name](SimpleNamespace(apply=graph(bridge.optional(f"hpex.{module}", name).apply)))
    experts(graph(_experts_op()))


def long_sdpa() -> None:
    for causal in (True, False):
        attention(_sdpa(), causal, key_heads=1, shape=(1, 2048, 2, 128))


def tiled_sdpa() -> None:
    """A mask plane of 2^31 bytes, cut into the largest tile below that and the rest. The CPU checks the last rows."""
    length, rows = 256 if bridge.is_simulated() else 2**15, 32
    inputs = [tensor.bfloat16().float().requires_grad_() for tensor in torch.randn(3, 1, 1, length, 128)]
    query, key, value = moved = [tensor.detach().to(HPU, torch.bfloat16).requires_grad_() for tensor in inputs]
    mask = torch.full((1, 1, length, length), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16).triu_(1)
    mask[..., length // 2 :, : length // 2] = torch.finfo(torch.bfloat16).min
    tiles = zip(
        query.split(length - 1, 2), map(torch.Tensor.contiguous, mask.to(HPU).split(length - 1, 2)), strict=True
    )
    output = torch.cat([_sdpa().apply(q, key, value, bias, 0.0, False, None, "None", True) for q, bias in tiles], 2)
    last_queries, last_mask = inputs[0][:, :, -rows:], mask[:, :, -rows:].float()
    expected = functional.scaled_dot_product_attention(last_queries, inputs[1], inputs[2], last_mask)
    expect(bool(output.detach().cpu().isfinite().all()), "output is not finite")
    agree("output", output[:, :, -rows:], expected, BF16)
    expected.backward(upstream := torch.randn_like(expected))
    output[:, :, -rows:].backward(upstream.to(HPU, output.dtype))
    for name, ours, theirs in zip(("query", "key", "value"), moved, inputs, strict=True):
        agree(f"gradient of the {name}", ours.grad, theirs.grad, BF16)


def uneven_rotary() -> None:
    rotary(bridge.optional("hpex.kernels", "RotaryPosEmbeddingHelperV2"), torch.bfloat16, equal_halves=False)


def _e4m3_limit() -> float:
    if (limit := E4M3_LIMITS.get(torch.get_device_module("hpu").get_device_name().lower())) is None:
        raise SkipTest("this card has no FP8")
    return limit


def stored_gemm() -> None:
    if not hasattr(torch.ops.hpu, "fp8_gemm_v2"):
        raise SkipTest("this release has no fp8_gemm_v2")
    check_fp8_gemm(_e4m3_limit())(fp8_gemm)


def flat_adamw() -> None:
    """On views of one flat buffer, as FSDP1 and ZeRO give. The second view gets its first gradient a step late."""
    flat, sizes = torch.randn(100), [37, 63]
    buffer = flat.to(HPU)
    moved, plain = ([nn.Parameter(view) for view in whole.split(sizes)] for whole in (buffer, flat))
    fused, stock = (
        kind(weights, lr=0.2, eps=1e-12, weight_decay=0.5)
        for kind, weights in ((bridge.optional("hpex.optimizers", "FusedAdamW"), moved), (torch.optim.AdamW, plain))
    )
    for step in range(3):
        gradients = torch.randn(100)
        fused.param_groups = []
        for index in range(min(step + 1, 2)):
            moved[index].grad, plain[index].grad = (each.split(sizes)[index] for each in (gradients.to(HPU), gradients))
            fused.param_groups.append(fused.defaults | {"params": [moved[index]], "step": step - index})
        fused.step()
        stock.step()
    agree("the flat buffer after 3 steps", buffer, flat)


KERNEL_TRIALS: dict[str, Callable[[], None]] = {
    "fused_sdpa_causal": partial(sdpa, True, backward=False),
    "fused_sdpa_masked": partial(sdpa, False, backward=False),
    "fused_sdpa_gqa": partial(sdpa, True, key_heads=2, backward=False),
    "fused_sdpa_backward": partial(sdpa, True, False, key_heads=2),
    "fused_sdpa_views": partial(sdpa, True, False, key_heads=2, one_projection=True),
    "fused_sdpa_long": long_sdpa,
    "fused_sdpa_tiled": tiled_sdpa,
    "fused_rms_norm": partial(as_at_start_up, "hpex.normalization", "FusedRMSNorm"),
    "fused_rotary": partial(as_at_start_up, "hpex.kernels", "RotaryPosEmbeddingHelperV2"),
    "fused_rotary_uneven": uneven_rotary,
    "fused_experts": lambda: CHECKS["mixture_of_experts"](_experts_op()),
    "fused_experts_many": lambda: experts(_experts_op(), count=128),
    "fused_experts_frozen": lambda: experts(_experts_op(), frozen=True),
    "fused_experts_transposed": lambda: experts(_experts_op(), permuted=False),
    "fp8_widening": lambda: widening(_e4m3_limit()),
    "fp8_gemm": stored_gemm,
    "fused_adamw": partial(as_at_start_up, "hpex.optimizers", "FusedAdamW"),
    "fused_adamw_flat": flat_adamw,
    "foreach_adamw": partial(adamw, partial(torch.optim.AdamW, foreach=True)),
    "fused_clip_norm": partial(as_at_start_up, "hpex.normalization", "FusedClipNorm"),
}
