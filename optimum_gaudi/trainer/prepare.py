"""The order in which a model is transformed before its first step."""

from collections import Counter
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor

from .. import ranks
from ..fp8.frozen import FrozenWeights, showing_plain_structure
from ..fp8.layers import Fp8Layers
from ..fp8.stored import stored_modules
from ..internals.fsdp import is_fsdp1_parameter
from ..internals.modules import BatchNorm
from ..internals.zero import whole_shape
from ..layouts.base import Layout
from ..layouts.paths import backward_on_every_rank
from ..layouts.quantized import keep_packing
from ..loading.host_memory import scratch
from ..loading.pretrained import claim_placeholders
from ..messages import warn_rank_zero
from ..settings import CompileSettings
from ..settings.files import read_settings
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
    frozen: FrozenWeights | None


def prepare(model: nn.Module, args: GaudiArgumentsMixin, layout: Layout, accelerator: Accelerator) -> Prepared:
    """The user's adapters are already on the model, and the optimizer is built afterwards."""
    _refuse_sharded_model(model)
    placeholders = claim_placeholders(model)
    device = layout.device
    device.disable_hub_kernels(model)
    keep_packing(model)
    if ranks.world_size() > 1:
        backward_on_every_rank(model)
        _warn_of_batch_norms(model)
    if layout.plugin_view:
        layout.plugin_view.warn_of_changes()
    _refuse_stored_weights(model, args)
    with showing_plain_structure(model):
        weights = _main_dtype(model)
        layout.plan(model)
        frozen = _frozen_weights(model, args, layout) if args.fp8_frozen_weights else None
        fp8 = _in_fp8(model, args, layout, frozen) if args.fp8 else None
        kernels = device.install_kernels(model, fp8)
    if frozen:
        _warn_of_idle_recipe(args, fp8)
        frozen.store(scratch().spill if layout.shards_weights else device.to_device)
    if args.sdp_on_bf16:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its home, it holds for every device
    compiler = Compiler(model, CompileSettings.read(args), layout, args.fp8) if device.compiles else None
    root = layout.distribute(model, placeholders or frozen is not None, accelerator)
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
    if frozen:
        summary["frozen"] = frozen.describe()
    if layout.context:
        summary["context"] = f"each row is cut over {layout.context.size} ranks"
    warn_rank_zero("Set-up:" + "".join(f"\n  {topic + ':':<11}{value}" for topic, value in summary.items()))
    return Prepared(model, root, fp8, compiler, frozen)


def _frozen_weights(model: nn.Module, args: GaudiArgumentsMixin, layout: Layout) -> FrozenWeights:
    recipe = fp8_recipe(args)
    return FrozenWeights(model, recipe.exclude_modules, layout.device.stored_products(recipe, args.fp8))


def _warn_of_idle_recipe(args: GaudiArgumentsMixin, fp8: Fp8Layers | None) -> None:
    idle = read_settings(args.fp8_config, "fp8_config").keys() - {"exclude_modules", "emulate"}
    if idle and not (fp8 and fp8.layers):
        warn_rank_zero(
            f"These keys of fp8_config have no effect, since only trained layers with fp8=True follow the recipe: "
            f"{', '.join(sorted(idle))}."
        )


def _in_fp8(model: nn.Module, args: GaudiArgumentsMixin, layout: Layout, frozen: FrozenWeights | None) -> Fp8Layers:
    minimize_memory = args.minimize_memory or layout.shards_weights  # resharding cannot free an FP8 copy
    keeps_casts = args.gradient_accumulation_steps > 1 and not minimize_memory
    fp8 = Fp8Layers(model, layout.device.fp8_engine(fp8_recipe(args), minimize_memory), keeps_casts, frozen)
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


def _refuse_stored_weights(model: nn.Module, args: GaudiArgumentsMixin) -> None:
    if stored_modules(model) and not args.fp8_frozen_weights:
        raise ValueError(
            f"An earlier trainer has rounded this {type(model).__name__}'s frozen weights to FP8, and this one has "
            "fp8_frozen_weights=False. Set it to True, or load the model afresh."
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
