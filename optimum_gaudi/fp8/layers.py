"""Routes the selected layers through an FP8 engine during training steps."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..experts import set_runner, stacks
from ..forwards import LinearPart, StandIn, replace_forward, stand_in_of
from ..internals.zero import whole_shape
from ..overrides import override
from ..structure import adapts_parameters
from .engine import Engine, Fp8Layer
from .experts import Fp8Experts
from .frozen import FrozenWeights
from .product import Product
from .selection import Selection, select_layers


class _Fp8Linear(StandIn):
    module: nn.Linear | Conv1D

    def __init__(self, module: nn.Linear | Conv1D) -> None:
        self.module, earlier = module, stand_in_of(module)
        if isinstance(earlier, _Fp8Linear):  # from another trainer
            earlier = earlier.part
        self.part: LinearPart | None = earlier if isinstance(earlier, LinearPart) else None

    def _through(self, product: Product, inputs: torch.Tensor) -> torch.Tensor:
        if not product.active or inputs.numel() == 0:
            return self._plain(inputs)
        return product.multiply(inputs, *self._operands(), self._plain)

    def _plain(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.part(inputs) if self.part else self.original(inputs)

    def _operands(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = self.module.weight.T if isinstance(self.module, Conv1D) else self.module.weight
        return self.part.operands() if self.part else (weight, self.module.bias)


class Fp8Forward(Product, _Fp8Linear):
    """Runs one linear layer in FP8."""

    def __init__(self, module: nn.Linear | Conv1D, engine: Engine) -> None:
        _Fp8Linear.__init__(self, module)
        shape = self.part.shape if self.part else whole_shape(module.weight)
        in_features, out_features = shape if isinstance(module, Conv1D) else shape[::-1]
        Product.__init__(self, engine, in_features, out_features, module.bias is not None)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return self._through(self, input)


class _Fp8Reference(_Fp8Linear):
    """Runs a reference model's layer with the scales of the trained model's."""

    def __init__(self, module: nn.Linear | Conv1D, trained: Product) -> None:
        super().__init__(module)
        self.trained = trained

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return self._through(self.trained, input)


class Fp8Layers:
    """The converted layers of one model."""

    def __init__(
        self, model: nn.Module, engine: Engine, keeps_casts: bool, frozen: FrozenWeights | None = None
    ) -> None:
        """`keeps_casts` allows an FP8 copy of the weights between the micro-batches of an optimizer step.

        The `frozen` weights have products of their own, which are only switched on and off from here.
        """
        self.stored = frozen.products if frozen else None
        theirs = frozen.names if frozen else {}
        self.engine, self.keeps_casts = engine, keeps_casts and not adapts_parameters(model)
        self.selection = select_layers(model, engine.recipe.exclude_modules)
        self._linears = {name: Fp8Forward(m, engine) for name, m in self.selection.layers.items() if m not in theirs}
        self._experts = {name: Fp8Experts(m, engine) for name, m in self.selection.experts.items() if m not in theirs}
        self.layers: dict[str, Fp8Layer] = dict(self._linears)  # a device may add its attention layers
        for name, experts in self._experts.items():
            self.layers |= experts.named_products(name)
        self.takes_experts = True
        self.keeps_micro_batches = False  # as a run must that began before steps could be balanced
        self.followed = False  # whether steps have passes that only follow the scales
        self._followers_ready = False
        self._shapes = _shapes(self.selection)
        self.attach(model)

    def lend_to(self, reference: nn.Module) -> bool:
        """Have a model with the same layers run in FP8 when this one does, and round alike. False if it has others."""
        try:
            theirs = select_layers(reference, self.engine.recipe.exclude_modules)
        except ValueError:
            return False
        if self.stored or _shapes(theirs) != self._shapes:
            return False
        for module, trained in zip(theirs.layers.values(), self._linears.values(), strict=True):
            replace_forward(_Fp8Reference(module, trained))
        for stacked, experts in zip(theirs.experts.values(), self._experts.values(), strict=True):
            twin = copy.copy(experts)
            twin.module = stacked
            set_runner(stacked, "fp8", twin)
        self.followed = True
        return True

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
        return not self.layers or any(layer.measured for layer in self.layers.values())

    def describe(self) -> str:
        return f"{self.engine.description}; {self.selection.describe()}"

    @contextmanager
    def micro_batch(self, same_weights: bool | None, hold: bool | None = None) -> Iterator[None]:
        """FP8 is on inside this block only, which must span forward and backward. See `Engine.micro_batch`."""
        engine, layers = self.engine, self.layers.values()
        if self.followed and not self._followers_ready:
            for layer in layers:
                if layer.measured:
                    layer.ready_to_follow()
            self._followers_ready = True
        with self.switched(True, not hold), engine.micro_batch(same_weights if self.keeps_casts else None, hold):
            yield
        measured = sum(layer.measured for layer in layers)
        for layer in layers:
            layer.finish_measuring()
        if engine.measuring or not engine.measures_once or measured != sum(layer.measured for layer in layers):
            self._followers_ready = False

    @contextmanager
    def switched(self, on: bool, measuring: bool = True) -> Iterator[None]:
        """Without `measuring`, the layers that have no scales yet stay off."""
        before = [(layer, layer.active) for layer in self.layers.values()]
        for layer, _ in before:
            layer.active = on and (measuring or layer.measured)
        try:
            with override(self.stored, "active", on) if self.stored else nullcontext():
                yield
        finally:
            for layer, active in before:
                layer.active = active

    def following(self) -> AbstractContextManager[None]:
        """Spans a pass that is compared with the trained one, and so must have its scales and leave them alone."""
        self.followed = True  # if it was not, this pass may be too late for that
        return override(self.engine, "following", self._followers_ready)

    def state(self) -> dict[str, object]:
        return {name: layer.state() for name, layer in self.layers.items() if layer.measured}

    def load_state(self, state: dict[str, object]) -> None:
        self._followers_ready = False
        for name, layer in self.layers.items():
            layer.measured = name in state
            if layer.measured:
                layer.load_state(state[name])


def _shapes(selection: Selection) -> list[torch.Size]:
    weights = [module.weight for module in selection.layers.values()]
    weights += [stack.weight for module in selection.experts.values() for stack in stacks(module)]
    return [*map(whole_shape, weights)]
