"""The models that a trainer runs beside the one that it trains: a reference, a reward model or a teacher."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedModel

from .. import ranks
from ..batching.pipeline import BatchPipeline
from ..internals.modules import intercept_calls
from ..internals.zero import is_zero3_parameter
from ..layouts import choose_layout
from ..layouts.appearance import refuse_whole_weight_methods, showing_shapes
from ..layouts.base import Layout
from ..layouts.quantized import keep_packing
from ..loading.pretrained import claim_placeholders
from ..messages import warn_rank_zero
from ..overrides import wrap_method
from ..settings import CompileSettings
from ..structure import has_adapters, unique_tensors
from .compilation import Compiler
from .equal_rows import step_source
from .prepare import Prepared, is_sharded

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

_REFERENCE = re.compile(r"(^|_)ref(erence)?(_|$)")
_READS_HEAD = re.compile(r"lm_head\.weight|get_output_embeddings\(")  # as a loss without logits does
_HANDED_OVER, _DISTRIBUTED = "_gaudi_handed_over", "_gaudi_distributed"  # a model's attributes
_HOW_TO_SAVE = (
    "Save it before training. To keep it whole, load it with its class's own from_pretrained, and move it with .to() "
    "instead of accelerator.prepare_model."
)


@dataclass
class SecondModel:
    name: str  # the trainer's attribute
    model: nn.Module
    root: nn.Module
    layout: Layout
    compiler: Compiler | None
    in_fp8: bool
    batches: BatchPipeline | None = None

    @property
    def is_reference(self) -> bool:
        return bool(_REFERENCE.search(self.name))


def keep_off_device(accelerator: Accelerator, layout: Layout) -> None:
    """`prepare_model(model, evaluation_mode=True)` hands a second model over. One to be sharded may not fit whole."""
    if layout.shards_weights:
        wrap_method(accelerator, "prepare_model", partial(_prepare_model, layout))


def _prepare_model(
    layout: Layout,
    accelerator: Accelerator,
    stock: Callable[..., nn.Module],
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> nn.Module:
    if not evaluation_mode or device_placement is False:
        return stock(model, device_placement, evaluation_mode)
    return stock(hand_over(model, layout), False, True)


def hand_over(model: nn.Module, layout: Layout) -> nn.Module:
    """Mark it for sharding. If a script runs it before that, it goes to the device whole."""
    if not ({_HANDED_OVER, _DISTRIBUTED} & vars(model).keys() or is_sharded(model)):
        vars(model)[_HANDED_OVER] = model.register_forward_pre_hook(partial(_place, layout))
    return model


def _place(layout: Layout, model: nn.Module, inputs: object) -> None:
    if next(model.parameters()).device.type != layout.device.torch_device.type:
        layout.device.place(model)


def find_second_models(trainer: "GaudiTrainerMixin") -> dict[str, nn.Module]:
    """Those among its attributes that every rank has, and that share no weight with the trained model."""
    found, taken = {}, set(trainer.model.parameters())
    for name, value in _attributes(trainer):
        model = getattr(value, "module", None) if type(value).__name__ == "DeepSpeedEngine" else value
        if not isinstance(model, nn.Module) or name in ("model", "model_wrapped", "deepspeed"):
            continue
        known = isinstance(model, PreTrainedModel) or has_adapters(model) or _HANDED_OVER in vars(model)
        if known and (weights := set(model.parameters())) and taken.isdisjoint(weights):
            found[name], taken = model, taken | weights
    everyones = ranks.all_gather_json("looking for second models", list(found))
    return {name: found[name] for name in everyones[0] if all(name in theirs for theirs in everyones)}


def _attributes(trainer: object) -> Iterator[tuple[str, object]]:
    for name, value in vars(trainer).items():
        if "dataset" not in name and isinstance(value, list | tuple | dict | nn.ModuleList | nn.ModuleDict):
            items = value.items() if isinstance(value, Mapping | nn.ModuleDict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in items if isinstance(item, nn.Module))
        else:
            yield name, value


def prepare_second(name: str, model: nn.Module, trainer: "GaudiTrainerMixin", trained: Prepared) -> SecondModel | None:
    """Gives it the trained model's kernels, and its layout if it was handed over. None if it must stay as it is."""
    first, is_reference = trainer._gaudi.layout, bool(_REFERENCE.search(name))
    device, placeholders = first.device, claim_placeholders(model)
    if handed := vars(model).pop(_HANDED_OVER, None):
        handed.remove()
    ours = placeholders or handed is not None
    if earlier := vars(model).get(_DISTRIBUTED):  # another trainer's work, which cannot be undone
        with showing_shapes({t: earlier.layout.full_shape(key, t) for key, t in unique_tensors(model).items()}):
            in_fp8 = bool(is_reference and trained.fp8 and trained.fp8.lend_to(model))
        device.share_kernels(model, in_fp8)
        return replace(earlier, name=name, in_fp8=in_fp8)
    on_device = all(weight.device.type == device.torch_device.type for weight in model.parameters())
    sharded = is_sharded(model) or any(map(is_zero3_parameter, model.parameters()))
    if not all(ranks.all_gather_json("preparing a second model", ours or (on_device and not sharded))):
        return None
    layout = _layout_like(first, ours and first.shards_weights, is_reference)
    device.disable_hub_kernels(model)
    if layout.shards_weights:
        keep_packing(model.requires_grad_(False))
    layout.plan(model)
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) and layout.shards_weights else None
    if head is not None and _READS_HEAD.search(step_source(trainer)):
        layout.allow_reads_of(model, head)
    in_fp8 = bool(is_reference and trained.fp8 and trained.fp8.lend_to(model))
    device.share_kernels(model, in_fp8)
    compiles = trained.compiler is not None and bool(trained.compiler.blocks)
    compiler = Compiler(model, CompileSettings.read(trainer.args), layout, in_fp8) if compiles else None
    root = layout.distribute_frozen(model, placeholders, trainer.accelerator) if ours else model
    second = SecondModel(name, model, root, layout, compiler, in_fp8)
    if layout.shards_weights:
        vars(model)[_DISTRIBUTED] = second
        intercept_calls(model, _outside_inference_mode)
        refuse_whole_weight_methods(model, _HOW_TO_SAVE)
    rounded = is_reference and trainer.args.fp8_frozen_weights
    _announce(name, layout, first, in_fp8, is_reference and trained.fp8 is not None and not rounded)
    if rounded:
        warn_rank_zero(
            f"{name} keeps its weights as they are, so fp8_frozen_weights=True adds rounding to its difference from "
            "the trained model. With adapters and no reference model, the rounded base is the reference."
        )
    return second


def _layout_like(first: Layout, sharded: bool, is_reference: bool) -> Layout:
    settings = first.settings
    if not sharded:
        return choose_layout(replace(settings, fsdp=None, deepspeed_plugin=None, tensor_parallel_size=1), first.device)
    if not is_reference and settings.fsdp:  # it may be of another architecture
        settings = replace(settings, fsdp=replace(settings.fsdp, wrap_classes=()), tensor_parallel_size=1)
    return choose_layout(settings, first.device)


def _outside_inference_mode(call: Callable[..., object], /, *positional: object, **keywords: object) -> object:
    """Sharding engines write into their buffers at each call, which one that was made in that mode forbids."""
    inference = torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if inference else nullcontext(), torch.no_grad() if inference else nullcontext():
        return call(*positional, **keywords)


def _announce(name: str, layout: Layout, first: Layout, in_fp8: bool, should_be_in_fp8: bool) -> None:
    if layout.shards_weights:
        warn_rank_zero(f"{name} is frozen, and sharded by {layout.describe()}. All ranks must call it together.")
    elif first.shards_weights:
        warn_rank_zero(
            f"{name} is whole on every rank. To have it frozen and sharded, pass it through "
            "accelerator.prepare_model(model, evaluation_mode=True)."
        )
    if in_fp8:
        warn_rank_zero(f"{name} runs in FP8 with the trained model's scales, so that both round alike.")
    elif should_be_in_fp8:
        warn_rank_zero(
            f"{name} has other layers than the trained model, so it stays out of FP8, and rounding adds to the "
            "difference between the two. Train with fp8=False if that matters."
        )
