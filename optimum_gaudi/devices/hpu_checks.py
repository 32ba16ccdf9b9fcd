"""Compares each of Intel's fused kernels with plain torch on the CPU, and raises AssertionError if they disagree.

The trainer runs `CHECKS` at start-up. gaudi-doctor runs the same comparisons, also at other sizes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..fp8.stored import E4M3, as_codes, quantize, widen
from ..fp8.stored_products import Gemm, StoredProducts, emulated_gemm
from .kernels import Function

HPU = torch.device("hpu")
# Allowed error, as a share of the expected tensor's norm: above each format's rounding, below a wrong formula.
FP32, BF16 = 5e-3, 3e-2


class Clipper(Protocol):
    def clip_norm(self, parameters: list[nn.Parameter]) -> Tensor: ...


def expect(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def agree(what: str, actual: Tensor | None, expected: Tensor | None, tolerance: float = FP32) -> None:
    if actual is None or expected is None:  # as a gradient may be
        raise AssertionError(f"there is no {what}")
    expect(actual.shape == expected.shape, f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    expect(bool(actual.isfinite().all()), f"{what} is not finite")
    error = float((actual - expected).norm() / expected.norm())
    expect(error <= tolerance, f"{what} is off by {error:.1%}; {tolerance:.1%} is allowed")


def noise(*shapes: Sequence[int], seed: int = 0) -> list[Tensor]:
    """Random tensors from a generator of their own, so that the run's random numbers stay the same."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]


def agree_in_training(
    on_hpu: Callable[..., Tensor],
    on_cpu: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    dtype: torch.dtype = torch.float32,
    tolerance: float | None = None,
    trained: int | None = None,
) -> None:
    """Compare two functions' outputs and, unless gradients are off, those of the first `trained` inputs or of all."""
    tolerance = tolerance or (BF16 if dtype == torch.bfloat16 else FP32)
    moved = [tensor.to(HPU, dtype) for tensor in inputs]
    plain = [tensor.to(dtype).float().clone() for tensor in inputs]
    pairs = list(zip(moved, plain, strict=True))[:trained] if torch.is_grad_enabled() else []
    for ours, theirs in pairs:
        ours.requires_grad = theirs.requires_grad = True
    actual, expected = on_hpu(*moved), on_cpu(*plain)
    agree("output", actual, expected, tolerance)
    if pairs:
        (upstream,) = noise(expected.shape, seed=1)
        actual.backward(upstream.to(HPU, actual.dtype))
        expected.backward(upstream)
    for index, (ours, theirs) in enumerate(pairs):
        agree(f"gradient of input {index}", ours.grad, theirs.grad, tolerance)


def attention(
    kernel: Function,
    causal: bool,
    key_heads: int = 4,
    shape: tuple[int, int, int, int] = (2, 16, 4, 32),  # batch, length, query heads, head size
    recompute: bool = True,
    one_projection: bool = False,
) -> None:
    """Causal, or under the mask of packed rows. With `one_projection`, q, k and v are slices of one tensor."""
    batch, length, query_heads, size = shape
    heads, scale = [query_heads, key_heads, key_heads], 1.5 * size**-0.5  # not the default scale
    mask = None
    if not causal:
        lowest = torch.finfo(torch.bfloat16).min
        mask = torch.full((batch, 1, length, length), lowest, dtype=torch.float32).triu(1)
        mask[0, 0, length // 2 :, : length // 2] = lowest

    def views(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [part.transpose(1, 2) for part in (tensors[0].split(heads, 2) if one_projection else tensors)]

    def fused(*tensors: Tensor) -> Tensor:
        bias = None if mask is None else mask.to(HPU, torch.bfloat16)
        return kernel.apply(*views(tensors), bias, 0.0, causal, scale, "None", recompute)

    def plain(*tensors: Tensor) -> Tensor:
        query, key, value = views(tensors)
        return functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True
        )

    inputs = noise(*((batch, length, count, size) for count in ([sum(heads)] if one_projection else heads)))
    agree_in_training(fused, plain, inputs, torch.bfloat16)


def rms_norm(kernel: Function, dtype: torch.dtype) -> None:
    values, weight = noise((2, 8, 32), (32,))
    agree_in_training(
        lambda values, weight: kernel.apply(values, weight, 1e-5),
        lambda values, weight: functional.rms_norm(values, (32,), weight, 1e-5),
        [(values + 0.5) * 5e-3, weight],  # so small that epsilon counts
        dtype,
    )


def rotary(kernel: Function, dtype: torch.dtype, equal_halves: bool = True) -> None:
    """Each token has a row of its own in the tables, as transformers' models gather them."""
    batch, length, size = 2, 16, 32
    values, first, second = noise((batch, length, 4, size), *[(batch, 1, length, size // 2)] * 2)
    angles = torch.cat([first, first if equal_halves else second], -1) * 2

    def fused(values: Tensor, *tables: Tensor) -> Tensor:
        positions = torch.arange(batch * length, device=HPU).view(batch, length)
        return kernel.apply(values.transpose(1, 2), *(table.view(1, 1, -1, size) for table in tables), positions)

    def plain(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        left, right = values.transpose(1, 2).chunk(2, -1)
        return torch.cat([left, right], -1) * cos + torch.cat([-right, left], -1) * sin

    agree_in_training(fused, plain, [values, angles.cos(), angles.sin()], dtype, trained=1)


def experts(
    op: Callable[..., Tensor], activation: str = "silu", permuted: bool = True, count: int = 4, frozen: bool = False
) -> None:
    """`permuted` weights are [out, in]. With many experts, some get no token."""
    tokens, size, inner, chosen = 32, 64, 16, 2
    hidden, scores, up, down = noise((tokens, size), (tokens, count), (count, size, 2 * inner), (count, inner, size))
    shares, table = scores.softmax(-1).topk(chosen)
    stacks = [(stack.mT.contiguous() if permuted else stack) * stack.shape[1] ** -0.5 for stack in (up, down)]

    def fused(hidden: Tensor, shares: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return op(
            hidden_states=hidden,
            expert_routing_table=table.to(HPU),
            router_weights=shares,
            w12=list(up.unbind(0)),
            w3=list(down.unbind(0)),
            permuted_weights=permuted,
            activation=activation,
            experts_min=0,
            experts_max=count - 1,
        )

    def plain(hidden: Tensor, shares: Tensor, *stacks: Tensor) -> Tensor:
        up, down = ((stack.mT if permuted else stack)[table] for stack in stacks)
        gate, value = (hidden[:, None, None] @ up).chunk(2, -1)
        return (((getattr(functional, activation)(gate) * value) @ down)[:, :, 0] * shares[..., None]).sum(1)

    agree_in_training(fused, plain, [hidden, shares, *stacks], torch.bfloat16, trained=2 if frozen else None)


def widening(limit: float) -> None:
    """Every E4M3 value within the card's limit, in each dtype that may carry the bytes."""
    stored = torch.arange(256, dtype=torch.uint8, device="cpu")
    stored = stored * (stored.view(E4M3).float().abs() <= limit)
    scale, shape = torch.tensor(2.0**-9, dtype=torch.bfloat16, device="cpu"), torch.Size((16, 16))
    for carrier in (torch.uint8, torch.bfloat16, torch.float32):
        found = widen(as_codes(stored.view(carrier).to(HPU).clone(), shape), scale.to(HPU)).cpu()
        expect(torch.equal(found, widen(as_codes(stored, shape), scale)), f"bytes that {carrier} carries are changed")


def stored_product(gemm: Gemm, limit: float, transposed: bool, dtype: torch.dtype = torch.bfloat16) -> None:
    """Against the emulation, which rounds to the same FP8 values. The backward pass takes the weight the other way."""
    inputs, weight = noise((48, 64), (32, 64) if transposed else (64, 32))
    stored, scale = quantize(weight.to(dtype), limit)

    def linear(gemm: Gemm, inputs: Tensor) -> Tensor:
        operands = as_codes(stored.to(inputs.device), weight.shape), scale.to(inputs.device)
        return StoredProducts(limit, gemm, active=True).linear(inputs.to(dtype), *operands, None, transposed).float()

    agree_in_training(partial(linear, gemm), partial(linear, emulated_gemm), [inputs], dtype)


def _twins(seed: int) -> list[tuple[Tensor, Tensor]]:
    return [(tensor.to(HPU), tensor) for tensor in noise((16, 16), (16,), seed=seed)]


def _weights() -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    twins = _twins(0)
    return [nn.Parameter(moved) for moved, _ in twins], [nn.Parameter(plain) for _, plain in twins]


def _give_gradients(moved: list[nn.Parameter], plain: list[nn.Parameter], seed: int) -> None:
    for actual, expected, gradients in zip(moved, plain, _twins(seed), strict=True):
        actual.grad, expected.grad = gradients


def adamw(kind: Callable[..., torch.optim.Optimizer]) -> None:
    moved, plain = _weights()
    optimizers = [
        # Intel and torch apply eps at different points, so it is kept far below the gradients.
        each(weights, lr=0.2, betas=(0.8, 0.95), eps=1e-12, weight_decay=0.5)
        for each, weights in ((kind, moved), (torch.optim.AdamW, plain))
    ]
    for step in (1, 2, 3):
        _give_gradients(moved, plain, step)
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected in zip(moved, plain, strict=True):
        agree("a weight after 3 steps", actual, expected)


def clip_norm(kind: Callable[[list[nn.Parameter], float], Clipper], limit: float) -> None:
    moved, plain = _weights()
    _give_gradients(moved, plain, 1)
    agree("norm", kind(moved, limit).clip_norm(moved).reshape(()), nn.utils.clip_grad_norm_(plain, limit))
    for actual, expected in zip(moved, plain, strict=True):
        agree(f"gradient clipped to {limit:g}", actual.grad, expected.grad)


@contextmanager
def _neutral_modes() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("hpu", enabled=False),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng([0], device_type="hpu"),  # a kernel may take a seed that it has no use for
    ):
        yield


def _check(*cases: Callable[..., None]) -> Callable[[object], None]:
    def check(kernel: object) -> None:
        with _neutral_modes():
            for case in cases:
                case(kernel)

    return check


def check_experts(forms: Iterable[tuple[str, bool]]) -> Callable[[object], None]:
    """For these activations, each with whether the weights are permuted."""
    return _check(*(partial(experts, activation=name, permuted=permuted) for name, permuted in forms))


def check_fp8_gemm(limit: float) -> Callable[[object], None]:
    product = partial(stored_product, limit=limit)
    return _check(partial(product, transposed=True), partial(product, transposed=False, dtype=torch.float32))


CHECKS: dict[str, Callable[[object], None]] = {
    "FusedSDPA": _check(partial(attention, causal=True), partial(attention, causal=False, key_heads=2)),
    "FusedRMSNorm": _check(partial(rms_norm, dtype=torch.float32), partial(rms_norm, dtype=torch.bfloat16)),
    "RotaryPosEmbeddingHelperV2": _check(partial(rotary, dtype=torch.float32), partial(rotary, dtype=torch.bfloat16)),
    "mixture_of_experts": check_experts([("silu", True), ("gelu", False), ("relu", True)]),
    "FusedAdamW": _check(adamw),
    # The second limit must not clip.
    "FusedClipNorm": _check(partial(clip_norm, limit=1.0), partial(clip_norm, limit=1000.0)),
}
