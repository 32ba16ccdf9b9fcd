"""Routes the selected layers through an FP8 engine during training steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..forwards import LinearPart, StandIn, replace_forward, stand_in_of
from ..internals import whole_shape
from ..tensors import compute_dtype
from .emulation import GRADIENT, INPUT, WEIGHT, largest_magnitude
from .engine import Engine, Fp8Layer
from .recipe import Recipe
from .selection import select_layers


class Fp8Forward(StandIn):
    """Runs one linear layer in FP8.

    Delayed scaling takes each scale from the magnitudes of earlier micro-batches. The first one has none before it,
    so it runs in full precision and measures them.
    """

    module: nn.Linear | Conv1D

    def __init__(self, module: nn.Linear | Conv1D, engine: Engine) -> None:
        self.module, self.traceable = module, engine.traceable
        earlier = stand_in_of(module)
        if isinstance(earlier, Fp8Forward):  # from another trainer
            earlier = earlier.part
        self.part: LinearPart | None = earlier if isinstance(earlier, LinearPart) else None
        shape = self.part.shape if self.part else whole_shape(module.weight)
        in_features, out_features = shape if isinstance(module, Conv1D) else shape[::-1]
        self.kernel = engine.kernel(in_features, out_features, module.bias is not None)
        self._dtype = torch.float32
        self.active = self.measured = self._needs_gradient = False
        self._seen: dict[int, torch.Tensor] = {}

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        if not self.active or input.numel() == 0:
            return self._plain(input)
        if not self.measured:
            return self._measuring(input)
        return self._in_fp8(input) if self.traceable else self._in_fp8_uncompiled(input)

    def _plain(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.part(inputs) if self.part else self.original(inputs)

    def _operands(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = self.module.weight.T if isinstance(self.module, Conv1D) else self.module.weight
        return self.part.operands() if self.part else (weight, self.module.bias)

    def _in_fp8(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.kernel(inputs, *self._operands())

    _in_fp8_uncompiled = torch.compiler.disable(_in_fp8)

    @torch.compiler.disable
    def _measuring(self, inputs: torch.Tensor) -> torch.Tensor:
        self._dtype = dtype = compute_dtype(inputs)
        self._observe(INPUT, inputs, dtype)
        self._observe(WEIGHT, self._operands()[0], dtype)
        # A copy, since a hook on a view is lost when the model changes the view in place.
        output = self._plain(inputs).clone()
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

    def state(self) -> object:
        return self.kernel.state()

    def load_state(self, state: object) -> None:
        self.kernel.load_state(state)


class Fp8Layers:
    """The converted layers of one model."""

    def __init__(self, model: nn.Module, recipe: Recipe, engine: Engine) -> None:
        self.recipe, self.engine = recipe, engine
        self.selection = select_layers(model, recipe.exclude_modules)
        self._linears = {name: Fp8Forward(module, engine) for name, module in self.selection.layers.items()}
        self.layers: dict[str, Fp8Layer] = dict(self._linears)  # a device may add its attention layers
        self.attach(model)

    def attach(self, model: nn.Module) -> None:
        """Again before each run: checkpointing may have been turned on, or another trainer may have used the model."""
        for linear in self._linears.values():
            replace_forward(linear)
        self.engine.adapt_checkpointing(model)

    def describe(self) -> str:
        return f"{self.engine.description}; {self.selection.describe()}"

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        """FP8 is on inside this block only, which must span forward and backward."""
        self._activate(True)
        try:
            with self.engine.micro_batch():
                yield
        finally:
            self._activate(False)
        for layer in self.layers.values():
            layer.finish_measuring()

    def _activate(self, active: bool) -> None:
        for layer in self.layers.values():
            layer.active = active

    def state(self) -> dict[str, object]:
        return {name: layer.state() for name, layer in self.layers.items() if layer.measured}

    def load_state(self, state: dict[str, object]) -> None:
        for name, layer in self.layers.items():
            layer.measured = name in state
            if layer.measured:
                layer.load_state(state[name])
