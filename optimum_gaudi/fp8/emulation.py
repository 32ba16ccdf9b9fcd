"""Gaudi's FP8 recipe with real float8 casts on any device: its accuracy, not its speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from ..tensors import compute_dtype
from .engine import Engine, Kernel
from .recipe import E4M3_LIMITS, E5M2_LIMIT, Recipe

INPUT, WEIGHT, GRADIENT = range(3)


def largest_magnitude(tensor: torch.Tensor) -> torch.Tensor:
    low, high = torch.aminmax(tensor.detach())
    return torch.maximum(-low, high).float()


def to_fp8(tensor: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, limit: float) -> torch.Tensor:
    return (tensor.float() * scale).clamp_(-limit, limit).to(dtype)


class EmulatedKernel(Kernel):
    """Scales stay fixed during a micro-batch, so a checkpoint's recompute repeats the first pass exactly."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.reset()

    def reset(self) -> None:
        recipe, device = self.engine.recipe, self.engine.device
        hybrid = recipe.fp8_format == "HYBRID"
        self.forward_format = (
            (torch.float8_e4m3fn, E4M3_LIMITS[recipe.emulate]) if hybrid else (torch.float8_e5m2, E5M2_LIMIT)
        )
        # Row 0 scales for the forward format. Row 1 is for backward, which takes all three tensors in E5M2.
        self.limits = torch.tensor([[self.forward_format[1]], [E5M2_LIMIT]], device=device)
        self.scales = torch.ones(2, 3, device=device)
        self.history = torch.zeros(recipe.amax_history_len, 3, device=device)
        self.amax = torch.zeros(3, device=device)
        self.kept: dict[torch.dtype, torch.Tensor] = {}  # the weight's casts

    def __call__(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        self.called = True
        return self._multiply(inputs, weight, bias, follows=False)

    def follow(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self._multiply(inputs, weight, bias, follows=True)

    def _multiply(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, follows: bool
    ) -> torch.Tensor:
        kernel = _Follower(self) if follows else self
        dtype = compute_dtype(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            output = _Fp8Linear.apply(inputs.reshape(-1, inputs.shape[-1]).to(dtype), weight, bias, kernel)
        return output.view(*inputs.shape[:-1], -1)

    def observe(self, slot: int, tensor: torch.Tensor) -> None:
        if self.engine.measuring:
            self.amax[slot] = torch.maximum(self.amax[slot], largest_magnitude(tensor))

    def cast_weight(self, weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, limit: float) -> torch.Tensor:
        kept = {} if self.is_first_microbatch is None else self.kept
        if dtype not in kept:
            kept[dtype] = to_fp8(weight, scale, dtype, limit)
        return kept[dtype]

    def calibrate(self, amax: torch.Tensor, dtype: torch.dtype) -> None:
        self.amax = amax
        self.absorb(update=True)

    def absorb(self, update: bool) -> None:
        """Close a micro-batch that was measured."""
        self.history = torch.cat([self.amax.nan_to_num(0.0, 0.0)[None], self.history[:-1]])
        self.amax = torch.zeros_like(self.amax)
        if update:
            amax = self.history.amax(0)
            exponent = (torch.log2(self.limits / amax).floor() - self.engine.recipe.margin).clamp(-120, 120)
            self.scales = torch.where(amax > 0, torch.exp2(exponent), self.scales)

    def state(self) -> dict[str, object]:
        return {"scales": self.scales, "history": self.history}

    def load_state(self, state: dict[str, Any]) -> None:
        self.scales, self.history = state["scales"].to(self.scales), state["history"].to(self.history)
        if "calls" in state:  # the first release counted in each layer
            self.engine.micro_batches = max(self.engine.micro_batches, state["calls"])


class _Follower:
    """A kernel's scales, without its measuring and its kept casts."""

    cast_weight = staticmethod(to_fp8)

    def __init__(self, kernel: EmulatedKernel) -> None:
        self.scales, self.forward_format = kernel.scales, kernel.forward_format

    def observe(self, slot: int, tensor: torch.Tensor) -> None:
        pass


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        kernel: EmulatedKernel | _Follower,
    ) -> torch.Tensor:
        rounded = weight.to(inputs.dtype)
        kernel.observe(INPUT, inputs)
        kernel.observe(WEIGHT, rounded)
        forward, backward = kernel.scales
        kept = to_fp8(inputs, backward[INPUT], torch.float8_e5m2, E5M2_LIMIT) if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(kept, weight)
        ctx.kernel, ctx.scales = kernel, backward
        left = to_fp8(inputs, forward[INPUT], *kernel.forward_format).float()
        right = kernel.cast_weight(rounded, forward[WEIGHT], *kernel.forward_format).float()
        output = (left @ right.T).div_(forward[INPUT] * forward[WEIGHT])
        return (output if bias is None else output.add_(bias.to(inputs.dtype))).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (kept, weight), scales = ctx.saved_tensors, ctx.scales
        ctx.kernel.observe(GRADIENT, gradient)
        left = to_fp8(gradient, scales[GRADIENT], torch.float8_e5m2, E5M2_LIMIT).float()
        for_inputs = for_weight = for_bias = None
        if ctx.needs_input_grad[0]:
            right = ctx.kernel.cast_weight(weight.to(gradient.dtype), scales[WEIGHT], torch.float8_e5m2, E5M2_LIMIT)
            for_inputs = (left @ right.float()).div_(scales[GRADIENT] * scales[WEIGHT]).to(gradient.dtype)
        if ctx.needs_input_grad[1]:
            for_weight = (left.T @ kept.float()).div_(scales[GRADIENT] * scales[INPUT]).to(gradient.dtype)
        if ctx.needs_input_grad[2]:
            for_bias = gradient.sum(0)
        return for_inputs, for_weight, for_bias, None


class Emulation(Engine):
    name = "emulation"

    def start(self, recipe: Recipe) -> None:
        super().start(recipe)
        for kernel in cast(list[EmulatedKernel], self.kernels):
            kernel.reset()
        self.description = f"emulated with {recipe.emulate.capitalize()}'s limits (shows accuracy, is not faster)"

    def _new_kernel(self, in_features: int, out_features: int, bias: bool) -> Kernel:
        return EmulatedKernel(self)

    @contextmanager
    def _running(self) -> Iterator[None]:
        kernels = cast(list[EmulatedKernel], self.kernels)
        for kernel in kernels:
            if not kernel.has_cast:
                kernel.kept.clear()
        yield
        for kernel in kernels if self.measuring else ():
            if kernel.called:
                kernel.absorb(update=(self.micro_batches + 1) % self.recipe.interval == 0)
