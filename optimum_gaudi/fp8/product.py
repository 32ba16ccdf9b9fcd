"""One matrix product in FP8, and how it gets its first scales."""

from collections.abc import Callable

import torch

from ..tensors import compute_dtype
from .emulation import GRADIENT, INPUT, WEIGHT, largest_magnitude
from .engine import Engine


class Product:
    """Delayed scaling takes each scale from the magnitudes of earlier micro-batches.

    The first one has none before it, so it runs in full precision and measures them.
    """

    def __init__(self, engine: Engine, in_features: int, out_features: int, bias: bool) -> None:
        self.engine = engine
        self.kernel, self.traceable = engine.kernel(in_features, out_features, bias), engine.traceable
        self._dtype = torch.float32
        self.active = self.measured = self._needs_gradient = False
        self._seen: dict[int, torch.Tensor] = {}

    def multiply(
        self,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        plain: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        """As `F.linear`. `plain` computes the same from the inputs, in full precision."""
        if not self.measured:
            return self._measuring(inputs, weight, plain)
        return (self._in_fp8 if self.traceable else self._uncompiled)(inputs, weight, bias)

    def _in_fp8(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self.kernel.follow(inputs, weight, bias) if self.engine.following else self.kernel(inputs, weight, bias)

    @torch.compiler.disable
    def _uncompiled(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self._in_fp8(inputs, weight, bias)

    @torch.compiler.disable
    def _measuring(
        self, inputs: torch.Tensor, weight: torch.Tensor, plain: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        self._dtype = dtype = compute_dtype(inputs)
        self._observe(INPUT, inputs, dtype)
        self._observe(WEIGHT, weight, dtype)
        # A copy, since a hook on a view is lost when the model changes the view in place.
        output = plain(inputs).clone()
        if output.requires_grad:
            self._needs_gradient = True
            output.register_hook(lambda gradient: self._observe(GRADIENT, gradient, dtype))
        return output

    def _observe(self, slot: int, tensor: torch.Tensor | None, dtype: torch.dtype) -> None:
        if tensor is not None:
            amax = largest_magnitude(tensor).to(dtype).float()
            self._seen[slot] = torch.maximum(self._seen.get(slot, amax), amax)

    def finish_measuring(self) -> None:
        seen, self._seen = self._seen, {}
        if not seen or (self._needs_gradient and GRADIENT not in seen):
            return
        # Zero says nothing about the range to come (a batch with no labels, a gate that starts closed).
        values = torch.stack(list(seen.values()))
        if bool(((values > 0) & values.isfinite()).all()):
            amax = torch.stack([seen[INPUT], seen[WEIGHT], seen.get(GRADIENT, seen[INPUT] * 0)])
            self.kernel.calibrate(amax, self._dtype)
            self.measured = True

    def ready_to_follow(self) -> None:
        self.kernel.ready_to_follow()

    def state(self) -> object:
        return self.kernel.state()

    def load_state(self, state: object) -> None:
        self.kernel.load_state(state)
