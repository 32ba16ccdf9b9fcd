"""Intel's Transformer Engine behind the engine interface.

The engine's modules stay outside the model and get the model's own Parameters on each call. So FSDP, DeepSpeed and
PEFT see ordinary layers, and `_extra_state` is never part of a state dict.
"""

import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..internals.pretrained import Checkpoint
from ..messages import warn_rank_zero
from .engine import Engine, Kernel
from .recipe import Recipe

IMPORT_PATHS = ("intel_transformer_engine", "habana_frameworks.torch.hpex.experimental.transformer_engine")
INNER_OUTPUTS = ("output_router_logits", "output_attentions")  # hooks inside a block collect these


def _import_engine() -> ModuleType:
    reasons = []
    for path in IMPORT_PATHS:
        try:
            return import_module(path)
        except ImportError as error:
            reasons.append(f"{path}: {error}")
    raise ImportError(
        f"fp8=True on an HPU needs Intel's Transformer Engine, which did not import ({'; '.join(reasons)}). "
        "Use Intel's Gaudi image, which includes it, or train with fp8=False."
    )


class TransformerEngine(Engine):
    name = "transformer_engine"
    description = "Intel's Transformer Engine"

    def __init__(self, recipe: Recipe, device: torch.device, minimize_memory: bool) -> None:
        self._package, self.minimize_memory = _import_engine().__name__, minimize_memory
        self.traceable = os.environ.get("PT_TE_CUSTOM_OP") == "1"
        self._said, self._flags = set[str](), dict[str, object]()
        super().__init__(recipe, device)

    def start(self, recipe: Recipe) -> None:
        super().start(recipe)
        self.scaling = self.te.recipe.DelayedScaling(
            margin=recipe.margin,
            interval=recipe.interval,
            fp8_format=self.te.recipe.Format[recipe.fp8_format],
            amax_history_len=recipe.amax_history_len,
            amax_compute_algo=recipe.amax_compute_algo,
            reduce_amax=recipe.reduce_amax,
        )

    @property
    def te(self) -> ModuleType:
        return sys.modules[self._package]  # by name, since a model that holds a module cannot be copied

    def _new_kernel(self, in_features: int, out_features: int, bias: bool) -> Kernel:
        return _Linear(self, in_features, out_features, bias)

    def _running(self) -> AbstractContextManager[None]:
        # A kept cast is wrong once its scale has changed, so we say when that happens, not the engine's own counter.
        forced = self.measuring if self.measures_once or self.holding is not None else None
        return self.te.fp8_autocast(enabled=True, force_measurement=forced, fp8_recipe=self.scaling)

    def measure(self, forward: Callable[[], torch.Tensor], gradient: torch.Tensor) -> None:
        """One throw-away pass. The module takes its scales from it at its next call."""
        with torch.enable_grad(), self.te.fp8_autocast(enabled=True, force_measurement=True, fp8_recipe=self.scaling):
            forward().backward(gradient)

    def adapt_checkpointing(self, model: nn.Module) -> None:
        self._flags = configured_outputs(model)
        super().adapt_checkpointing(model)

    def adapted(self, stock: Checkpoint) -> Checkpoint:
        return stock if getattr(stock, "func", None) == self._checkpoint else partial(self._checkpoint, stock)

    def _checkpoint(self, stock: Checkpoint, function: Callable[..., object], *inputs: object) -> object:
        if reason := against_reentering(self._flags | getattr(function, "keywords", {})):
            if reason not in self._said:
                self._said.add(reason)
                warn_rank_zero(
                    f"Blocks that {reason} keep their activations, since the re-entrant checkpoints that Intel's "
                    "engine needs would lose those gradients. With fp8=False they can be recomputed."
                )
            return function(*inputs)

        def marked(*inputs: object) -> object:
            with self.te.distributed.activation_checkpointing():
                return function(*inputs)

        # The engine tells the first pass from the recompute by gradients being off, as only this kind has them.
        # It gives gradients only if an input needs one, which a frozen embedding's output does not.
        if isinstance(inputs[0], torch.Tensor) and inputs[0].is_floating_point() and not inputs[0].requires_grad:
            inputs = (inputs[0].detach().requires_grad_(), *inputs[1:])
        return stock(marked, *inputs, use_reentrant=True)


def configured_outputs(model: nn.Module) -> dict[str, object]:
    """Those of `INNER_OUTPUTS` that a config turns on, as keywords of a call."""
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    return {flag: True for flag in INNER_OUTPUTS if any(getattr(config, flag, False) for config in configs)}


def against_reentering(keywords: Mapping[str, object]) -> str | None:
    """From the keywords of a block's call. Such a checkpoint passes gradients through its plain outputs only."""
    if flag := next(filter(keywords.get, INNER_OUTPUTS), None):
        return f"run with {flag}=True"
    shared = next((name for name, value in keywords.items() if isinstance(value, MutableMapping)), None)
    return shared and f"share tensors through {shared}"


def read_state(module: nn.Module) -> tuple[str, object]:
    """The engine's state as plain values. Only bytes that this process has just made are unpickled."""
    state = module.get_extra_state()
    if isinstance(state, io.BytesIO):
        return "stream", torch.load(io.BytesIO(state.getvalue()), weights_only=False)
    if isinstance(state, torch.Tensor):
        return "pickle", pickle.loads(state.cpu().numpy().tobytes())
    return "plain", state


def write_state(module: nn.Module, saved: Any) -> None:
    form, state = saved
    if form == "pickle":
        state = torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)
    elif form == "stream":
        torch.save(state, state := io.BytesIO())
        state.seek(0)
    module.set_extra_state(state)


def follower_of(module: nn.Module, follower: nn.Module) -> nn.Module:
    """Each call of a module may take new scales, so a pass that must leave them alone gets a copy that never measures.

    Not for use inside `fp8_autocast`, as the state has the engine's count of nested contexts too.
    """
    follower.set_extra_state(module.get_extra_state())
    return follower.eval()


class _Linear(Kernel):
    def __init__(self, engine: TransformerEngine, in_features: int, out_features: int, bias: bool) -> None:
        self.engine, self.shape, self.has_bias = engine, (out_features, in_features), bias
        self.module = self._new_module()
        self.follower: nn.Module | None = None

    def _new_module(self) -> nn.Module:
        return self.engine.te.Linear(
            *self.shape[::-1],
            bias=self.has_bias,
            skip_weight_param_allocation=True,
            minimize_memory=self.engine.minimize_memory,
        )

    def __call__(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        self.called = True
        return self.module(inputs, weight=weight.contiguous(), bias=bias, is_first_microbatch=self.is_first_microbatch)

    def follow(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        assert self.follower is not None, "ready_to_follow comes first"
        return self.follower(inputs, weight=weight.contiguous(), bias=bias)

    def ready_to_follow(self) -> None:
        self.follower = follower_of(self.module, self.follower or self._new_module())

    def calibrate(self, amax: torch.Tensor, dtype: torch.dtype) -> None:
        # Constant tensors with the measured magnitudes: the real ones are gone, or back in their shards.
        (rows, columns), values = self.shape, amax.to(dtype)
        shapes = ((1, columns), (rows, columns), (1, rows))
        inputs, weight, gradient = (value.expand(shape).clone() for value, shape in zip(values, shapes, strict=True))
        bias = gradient.new_zeros(rows) if self.has_bias else None
        self.engine.measure(lambda: self.module(inputs.requires_grad_(), weight=weight, bias=bias), gradient)

    def state(self) -> object:
        return read_state(self.module)

    def load_state(self, state: object) -> None:
        write_state(self.module, state)
