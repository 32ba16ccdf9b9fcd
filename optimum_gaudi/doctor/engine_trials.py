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
from ..devices.hpu_checks import FP32, HPU, agree, agree_in_training, expect, noise
from ..fp8.recipe import Recipe
from ..fp8.transformer_engine import IMPORT_PATHS, TransformerEngine
from ..internals.tracing import dynamo_settings
from . import bridge
from .compare import Prepare, train_like_the_cpu

Step = tuple[torch.Tensor, torch.Tensor | None]  # a layer's output, and the gradient of its input
FP8 = 0.2  # the allowed error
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


def _call(layer: nn.Module, *operands: torch.Tensor, **options: bool) -> torch.Tensor:
    values, weight, bias = operands
    return layer(values, weight=weight, bias=bias, **options)


def linear() -> None:
    layer, operands = _bare_linear(), _operands()
    expect(not list(layer.parameters()), "skip_weight_param_allocation still allocated parameters")
    with _fp8():
        agree_in_training(partial(_call, layer), functional.linear, operands, tolerance=FP8)
        rounded = _call(layer, *(tensor.to(HPU) for tensor in operands)).cpu()
    expect(not torch.allclose(rounded, functional.linear(*operands), atol=0.05), "the output shows no FP8 rounding")


def _step(function: Callable[..., torch.Tensor], operands: list[torch.Tensor], device: torch.device) -> Step:
    values, *others = (tensor.detach().to(device).requires_grad_() for tensor in operands)
    output = function(values, *others)
    output.backward(noise(output.shape)[0].to(device) * TINY)
    return output.detach().cpu(), values.grad


def _fp8_step(function: Callable[..., torch.Tensor], operands: list[torch.Tensor], measure: bool = False) -> Step:
    with _fp8(interval=16, force_measurement=measure):
        return _step(function, operands, HPU)


def _is_right(when: str, actual: Step, operands: list[torch.Tensor]) -> None:
    expected = _step(functional.linear, operands, torch.device("cpu"))
    for what, ours, theirs in zip(("output", "gradient"), actual, expected, strict=True):
        agree(f"{what} {when}", ours, theirs, FP8)


def _measured(operands: list[torch.Tensor]) -> nn.Module:
    layer = _bare_linear()
    for _ in range(3):
        _fp8_step(partial(_call, layer), operands, measure=True)
    return layer


def force_measurement() -> None:
    """The package keeps the schedule itself: only a forced call may measure, and the very next call gets the scales."""
    layer, tiny, large = partial(_call, _bare_linear()), _operands(TINY), _operands()
    tiny[2].zero_()
    for call, measure in enumerate([False] * 17 + [True], 1):
        expect(not _fp8_step(layer, tiny, measure)[0].any(), f"call {call} had scales before any forced measurement")
    _is_right("just after a forced measurement", _fp8_step(layer, tiny), tiny)
    for _ in range(17):  # scales that fitted these would lose the tiny values again
        _fp8_step(layer, large)
    _is_right("after an interval without measuring", _fp8_step(layer, tiny), tiny)


def first_microbatch() -> None:
    first, updated = _operands(), _operands()
    layer = _measured([tensor * 2 for tensor in first])

    def step(operands: list[torch.Tensor], is_first: bool) -> Step:
        return _fp8_step(partial(_call, layer, is_first_microbatch=is_first), operands)

    for operands in (first, updated):
        _is_right("with a weight that was just cast", cast_now := step(operands, True), operands)
        for what, kept, expected in zip(("output", "gradient"), step(operands, False), cast_now, strict=True):
            agree(f"{what} with the kept weight", kept, expected, FP32 if what == "output" else FP8)


def extra_state() -> None:
    operands, restored = _operands(TINY), _bare_linear()
    restored.set_extra_state(_measured(operands).get_extra_state())
    _is_right("with restored scales", _fp8_step(partial(_call, restored), operands), operands)


def compiled_engine() -> None:
    """In one graph, and with no new one once each kind of call has been seen. Needs PT_TE_CUSTOM_OP=1 at import."""
    bridge.skip_unless_mode("eager")
    operands = _operands(TINY)
    layer = torch.compile(partial(_call, _measured(operands)), backend="hpu_backend", dynamic=False, fullgraph=True)
    cycle = [(True, True), (False, True), (False, False)]  # whether to measure, and whether to cast the weight

    def run(cycles: int) -> None:
        for measure, is_first in cycle * cycles:
            step = _fp8_step(partial(layer, is_first_microbatch=is_first), operands, measure)
            _is_right("of the compiled layer", step, operands)

    with dynamo_settings({"allow_unspec_int_on_nn_module": True, "recompile_limit": 64}):
        run(2)
        with torch.compiler.set_stance("fail_on_recompile"):
            run(6)  # past the recipe's interval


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


def following() -> None:
    """A reference's pass has the scales of the trained one, also when that has just measured, and leaves them alone."""
    _engine()
    engine = TransformerEngine(Recipe(interval=1, margin=0), HPU, minimize_memory=False)
    kernel, (values, weight, bias) = engine.kernel(16, 16, bias=True), (t.to(HPU) for t in _operands(TINY))
    kernel.calibrate(torch.stack([values.abs().max(), weight.abs().max(), weight.new_tensor(4.0)]), torch.float32)
    for size in (8, 8, 1):  # the first saturates, so new scales give another output
        kernel.ready_to_follow()
        with engine.micro_batch():
            trained = kernel(values * size, weight, bias)
            for _ in range(2):
                agree("output of the copy", kernel.follow(values * size, weight, bias), trained.cpu())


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


def train_on_the_engine(wrap: Prepare, rank: int, ranks: int) -> nn.Module:
    def prepare(model: nn.Sequential) -> nn.Module:
        model[0] = _EngineLinear(cast(nn.Linear, model[0]))
        return wrap(model)

    with _fp8():
        return train_like_the_cpu(prepare, tolerance=FP8, rank=rank, ranks=ranks)


ENGINE_TRIALS: dict[str, Callable[[], None]] = {
    "te_linear": linear,
    "te_force_measurement": force_measurement,
    "te_first_microbatch": first_microbatch,
    "te_extra_state": extra_state,
    "te_first_step_and_resume": first_step_and_resume,
    "te_following": following,
    "te_activation_checkpointing": activation_checkpointing,
    "te_fused_attention": fused_attention,
}
