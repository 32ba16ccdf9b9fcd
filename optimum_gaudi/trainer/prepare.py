"""The order in which a model is transformed before its first step."""

from collections import Counter
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor

from .. import ranks
from ..fp8.layers import Fp8Layers
from ..internals import BatchNorm, is_fsdp1_parameter, whole_shape
from ..layouts.base import Layout
from ..layouts.paths import backward_on_every_rank
from ..layouts.quantized import keep_packing
from ..loading.pretrained import claim_placeholders
from ..messages import warn_rank_zero
from ..settings import CompileSettings
from ..settings.resolve import fp8_recipe
from ..tensors import dtype_name
from ..training_args import GaudiArgumentsMixin
from .compilation import Compiler


@dataclass(frozen=True)
class Prepared:
    model: nn.Module
    root: nn.Module  # the model, or the layout's wrapper around it
    fp8: Fp8Layers | None
    compiler: Compiler | None


def prepare(model: nn.Module, args: GaudiArgumentsMixin, layout: Layout, accelerator: Accelerator) -> Prepared:
    """The user's adapters are already on the model, and the optimizer is built afterwards."""
    _refuse_sharded_model(model)
    placeholders = claim_placeholders(model)
    weights, device = _main_dtype(model), layout.device
    device.disable_hub_kernels(model)
    keep_packing(model)
    if ranks.world_size() > 1:
        backward_on_every_rank(model)
        _warn_of_batch_norms(model)
    if layout.plugin_view:
        layout.plugin_view.warn_of_changes()
    layout.plan(model)
    fp8 = _in_fp8(model, args, layout) if args.fp8 else None
    kernels = device.install_kernels(model, fp8)
    if args.sdp_on_bf16:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its home, it holds for every device
    compiler = Compiler(model, CompileSettings.read(args), layout, args.fp8) if device.compiles else None
    root = layout.distribute(model, placeholders, accelerator)
    device.capture_training(model)

    autocast = f", {args.mixed_precision} autocast" if args.mixed_precision != "no" else ""
    summary = {
        "device": device.describe(),
        "ranks": ranks.world_size(),
        "precision": f"{weights} weights{autocast}",
        "FP8": fp8.describe() if fp8 else "off",
        "kernels": ", ".join(kernels) or "the model's own",
        "compiling": compiler.description if compiler else "off",
        "sharding": layout.describe(),
    }
    if layout.context:
        summary["context"] = f"each row is cut over {layout.context.size} ranks"
    warn_rank_zero("Set-up:" + "".join(f"\n  {topic + ':':<11}{value}" for topic, value in summary.items()))
    return Prepared(model, root, fp8, compiler)


def _in_fp8(model: nn.Module, args: GaudiArgumentsMixin, layout: Layout) -> Fp8Layers:
    minimize_memory = args.minimize_memory or layout.shards_weights  # resharding cannot free an FP8 copy
    keeps_casts = args.gradient_accumulation_steps > 1 and not minimize_memory
    fp8 = Fp8Layers(model, layout.device.fp8_engine(fp8_recipe(args), minimize_memory), keeps_casts)
    if fp8.selection.experts:
        warn_rank_zero(
            "Experts in FP8 keep every token. For that, each layer waits for its routing once per pass, and rounds "
            "each expert's rows up to a power of two. fp8_config={'exclude_modules': 'experts'} avoids both."
        )
    return fp8


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(weight, DTensor) or is_fsdp1_parameter(weight) for weight in model.parameters())


def _refuse_sharded_model(model: nn.Module) -> None:
    if is_sharded(model):
        raise ValueError(
            f"This {type(model).__name__} is sharded already, by an earlier trainer or by from_pretrained's "
            "distributed_config. Use that trainer again, or load the model afresh and pass fsdp=True."
        )


def _warn_of_batch_norms(model: nn.Module) -> None:
    kinds = {type(module) for module in model.modules() if isinstance(module, BatchNorm)} - {nn.SyncBatchNorm}
    if kinds:
        warn_rank_zero(
            "This model has batch norms. In training each takes its statistics from one rank's rows, so the result "
            "differs from that of one process with the same global batch. Train on one rank if that matters."
        )


def _main_dtype(model: nn.Module) -> str:
    sizes = Counter[str]()
    for weight in model.parameters():
        sizes[dtype_name(weight.dtype)] += whole_shape(weight).numel()
    return sizes.most_common(1)[0][0] if sizes else "no"
