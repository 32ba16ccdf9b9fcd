"""Routes the selected layers through an FP8 engine during training steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..experts import set_runner
from ..forwards import LinearPart, StandIn, replace_forward, stand_in_of
from ..internals import whole_shape
from ..structure import adapts_parameters
from .engine import Engine, Fp8Layer
from .experts import Fp8Experts
from .product import Product
from .selection import select_layers


class Fp8Forward(Product, StandIn):
    """Runs one linear layer in FP8."""

    module: nn.Linear | Conv1D

    def __init__(self, module: nn.Linear | Conv1D, engine: Engine) -> None:
        self.module, earlier = module, stand_in_of(module)
        if isinstance(earlier, Fp8Forward):  # from another trainer
            earlier = earlier.part
        self.part: LinearPart | None = earlier if isinstance(earlier, LinearPart) else None
        shape = self.part.shape if self.part else whole_shape(module.weight)
        in_features, out_features = shape if isinstance(module, Conv1D) else shape[::-1]
        super().__init__(engine, in_features, out_features, module.bias is not None)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        if not self.active or input.numel() == 0:
            return self._plain(input)
        return self.multiply(input, *self._operands(), self._plain)

    def _plain(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.part(inputs) if self.part else self.original(inputs)

    def _operands(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = self.module.weight.T if isinstance(self.module, Conv1D) else self.module.weight
        return self.part.operands() if self.part else (weight, self.module.bias)


class Fp8Layers:
    """The converted layers of one model."""

    def __init__(self, model: nn.Module, engine: Engine, keeps_casts: bool) -> None:
        """`keeps_casts` allows an FP8 copy of the weights between the micro-batches of an optimizer step."""
        self.engine, self.keeps_casts = engine, keeps_casts and not adapts_parameters(model)
        self.selection = select_layers(model, engine.recipe.exclude_modules)
        self._linears = {name: Fp8Forward(module, engine) for name, module in self.selection.layers.items()}
        self._experts = {name: Fp8Experts(module, engine) for name, module in self.selection.experts.items()}
        self.layers: dict[str, Fp8Layer] = dict(self._linears)  # a device may add its attention layers
        for name, experts in self._experts.items():
            self.layers |= experts.named_products(name)
        self.takes_experts = True
        self.attach(model)

    def attach(self, model: nn.Module) -> None:
        """Again before each run: checkpointing may have been turned on, or another trainer may have used the model."""
        for linear in self._linears.values():
            replace_forward(linear)
        for experts in self._experts.values():
            set_runner(experts.module, "fp8", experts)
        self.engine.adapt_checkpointing(model)

    def leave_out_experts(self) -> None:
        self.takes_experts = False
        for name, experts in self._experts.items():
            for key in experts.named_products(name):
                self.layers.pop(key, None)  # so they never become active

    @property
    def measured(self) -> bool:
        """Whether the micro-batch that measures the first scales is over."""
        return any(layer.measured for layer in self.layers.values())

    def describe(self) -> str:
        return f"{self.engine.description}; {self.selection.describe()}"

    @contextmanager
    def micro_batch(self, same_weights: bool | None) -> Iterator[None]:
        """FP8 is on inside this block only, which must span forward and backward. See `Engine.micro_batch`."""
        self._activate(True)
        try:
            with self.engine.micro_batch(same_weights if self.keeps_casts else None):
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
