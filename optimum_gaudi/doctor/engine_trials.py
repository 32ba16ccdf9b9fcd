"""The trials of Intel's Transformer Engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import cast
from unittest import SkipTest

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..checkpoints.trees import load_tree, save_tree
from ..fp8.recipe import Recipe
from ..fp8.transformer_engine import IMPORT_PATHS, TransformerEngine
from . import bridge
from .compare import FP8, HPU, Prepare, agree, agree_in_training, expect, train_like_the_cpu

TINY = 1e-6  # rounds to zero in E4M3 at scale 1, so it survives only under a measured scale


def _engine() -> ModuleType:
    if bridge.hpu().get_device_name() == "GAUDI":
        raise SkipTest("first-generation Gaudi has no FP8")
    for path in IMPORT_PATHS:
        with suppress(ModuleNotFoundError):
            return import_module(path)
    raise SkipTest("intel_transformer_engine cannot be imported, and fp8=True needs it")


def _fp8(interval: int = 1, force_measurement: bool | None = None) -> AbstractContextManager[None]:
    engine = _engine()
    recipe = engine.recipe.DelayedScaling(interval=interval, fp8_format=engine.recipe.Format.HYBRID, reduce_amax=False)
    return engine.fp8_autocast(enabled=True, force_measurement=force_measurement, fp8_recipe=recipe)


def _bare_linear() -> nn.Module:
    return _engine().Linear(16, 16, bias=True, skip_weight_param_allocation=True)


def _operands(size: float = 1.0) -> list[torch.Tensor]:
    return [torch.randn(32, 16) * size, torch.randn(16, 16), torch.randn(16) * size]


def _call(layer: nn.Module, values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return layer(values, weight=weight, bias=bias)


def linear() -> None:
    layer, operands = _bare_linear(), _operands()
    expect(not list(layer.parameters()), "skip_weight_param_allocation still allocated parameters")
    with _fp8():
        agree_in_training(partial(_call, layer), functional.linear, operands, tolerance=FP8)
        rounded = _call(layer, *(tensor.to(HPU) for tensor in operands)).cpu()
    expect(not torch.allclose(rounded, functional.linear(*operands), atol=0.05), "the output shows no FP8 rounding")


def _measured(operands: list[torch.Tensor]) -> nn.Module:
    layer = _bare_linear()
    for _ in range(3):
        with _fp8(interval=16, force_measurement=True):
            _call(layer, *(tensor.to(HPU).requires_grad_() for tensor in operands)).sum().backward()
    return layer


def _keeps_tiny_values(what: str, layer: nn.Module, operands: list[torch.Tensor]) -> None:
    with _fp8(interval=16, force_measurement=False):
        agree(what, _call(layer, *(tensor.to(HPU) for tensor in operands)), functional.linear(*operands), FP8)


def force_measurement() -> None:
    operands = _operands(TINY)
    _keeps_tiny_values("output after measuring", _measured(operands), operands)


def extra_state() -> None:
    operands, restored = _operands(TINY), _bare_linear()
    restored.set_extra_state(_measured(operands).get_extra_state())
    _keeps_tiny_values("output with restored scales", restored, operands)


def first_step_and_resume() -> None:
    """The package's own adapter: scales from one measuring pass, then through a checkpoint file."""
    _engine()
    engine = TransformerEngine(Recipe(), HPU, minimize_memory=False)
    first, resumed = (engine.kernel(16, 16, bias=True) for _ in range(2))
    values, weight, bias = operands = _operands(TINY)
    first.calibrate(torch.stack([values.abs().max(), weight.abs().max(), torch.tensor(4.0)]).to(HPU), torch.float32)
    with engine.micro_batch():
        agree_in_training(first, functional.linear, operands, tolerance=FP8)
    with TemporaryDirectory() as folder:
        save_tree({"state": first.state()}, path := Path(folder, "state.safetensors"))
        resumed.load_state(load_tree(path)["state"])
    with engine.micro_batch():
        output = resumed(values.to(HPU), weight.to(HPU), bias.to(HPU))
    agree("output after resuming", output, functional.linear(*operands), FP8)


def activation_checkpointing() -> None:
    layer, passes = _bare_linear(), []

    def block(*operands: torch.Tensor) -> torch.Tensor:
        with _engine().distributed.activation_checkpointing():
            output = _call(layer, *operands)
        passes.append(output.detach().clone())
        return output

    for _ in range(2):  # the second step has measured scales, which the recompute must use again
        passes.clear()
        with _fp8():
            checkpointed = partial(checkpoint, block, use_reentrant=True)
            agree_in_training(checkpointed, functional.linear, _operands(), tolerance=FP8)
        first, recomputed = passes
        agree("recomputed output", recomputed, first)


def fused_attention() -> None:
    if bridge.hpu().get_device_name() == "GAUDI2":
        raise SkipTest("flash_attention_fp8 needs a Gaudi3")
    if not hasattr(_engine(), "FusedAttention"):
        raise SkipTest("this engine has no FusedAttention, and flash_attention_fp8 needs it")
    attention = _engine().FusedAttention(scale=0.125, attention_dropout=0.0, enable_recompute=False)
    inputs = list(torch.randn(3, 2, 4, 16, 32))
    for _ in range(3):  # the inner tensors are measured rightly only once those before them have scales
        with _fp8(force_measurement=True):
            output = attention(*(tensor.to(HPU, torch.bfloat16).requires_grad_() for tensor in inputs), is_causal=True)
            output.backward(2 * torch.randn(output.shape).to(HPU, output.dtype))
    with _fp8():
        agree_in_training(
            partial(attention, attention_mask=None, is_causal=True, softmax_mode="None"),
            partial(functional.scaled_dot_product_attention, is_causal=True, scale=0.125),
            inputs,
            torch.bfloat16,
            FP8,
        )


class _EngineLinear(nn.Module):
    """Owns the parameters and hands them over per call, since FSDP swaps them."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias, self.layer = plain.weight, plain.bias, _bare_linear()

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return _call(self.layer, values, self.weight, self.bias)


def engine_under_fsdp(wrap: Prepare) -> None:
    def prepare(model: nn.Sequential) -> nn.Module:
        model[0] = _EngineLinear(cast(nn.Linear, model[0]))
        return wrap(model)

    with _fp8():
        train_like_the_cpu(prepare, tolerance=FP8)


ENGINE_TRIALS: dict[str, Callable[[], None]] = {
    "te_linear": linear,
    "te_force_measurement": force_measurement,
    "te_extra_state": extra_state,
    "te_first_step_and_resume": first_step_and_resume,
    "te_activation_checkpointing": activation_checkpointing,
    "te_fused_attention": fused_attention,
}
