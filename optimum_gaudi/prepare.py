"""The order in which a model is transformed before its first step."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from . import ranks
from .compilation import compile_model
from .devices import Device
from .fp8.layers import Fp8Layers
from .fp8.recipe import Recipe
from .messages import say
from .sharding.fsdp1 import Fsdp1
from .sharding.fsdp2 import Fsdp2
from .sharding.host_memory import releasing_freed_memory
from .sharding.layout import Layout, ShardedLayout
from .sharding.options import fsdp_options
from .sharding.pretrained import claim_placeholders
from .sharding.spmd import Spmd
from .sharding.zero import Zero
from .structure import whole_shape
from .tensors import dtype_name


@dataclass
class Prepared:
    model: nn.Module
    root: nn.Module  # what a step calls: the model, or a wrapper around it
    fp8: Fp8Layers | None


def choose_layout(args: Any, device: Device) -> Layout:
    options = fsdp_options(args)
    if device.spmd:
        return Spmd(args, device)
    if args.deepspeed_plugin is not None:
        return Zero(args, device)
    if options is None or ranks.world_size() == 1:
        return Layout(args, device)
    return (Fsdp1 if options.version == 1 else Fsdp2)(args, device, options)


def prepare(model: nn.Module, args: Any, device: Device, layout: Layout, accelerator: Any) -> Prepared:
    """The user's adapters are already on the model, and the optimizer is built afterwards."""
    _refuse_sharded_model(model)
    placeholders = claim_placeholders(model)
    weights = _main_dtype(model)
    device.admit(model)
    layout.split_layers(model)
    fp8 = None
    if args.fp8:
        recipe = Recipe.from_config(args.fp8_config)
        fp8 = Fp8Layers(model, recipe, device.fp8_engine(recipe))
    kernels = device.install_kernels(model, fp8)
    if args.sdp_on_bf16:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its home, it holds for every device
    if args.torch_compile:
        kernels.append(compile_model(model, args))
    if isinstance(layout, ShardedLayout):  # adds autocast, and keeps accelerate from wrapping the model for DDP later
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    with releasing_freed_memory() if layout.sharded else nullcontext():
        root = layout.distribute(model, placeholders)
    device.capture_training(model)

    autocast = f", {args.mixed_precision} autocast" if args.mixed_precision != "no" else ""
    summary = {
        "device": device.describe(),
        "ranks": ranks.world_size(),
        "precision": f"{weights} weights{autocast}",
        "FP8": fp8.describe() if fp8 else "off",
        "kernels": ", ".join(kernels) or "the model's own",
        "sharding": layout.describe(),
    }
    say("Set-up:" + "".join(f"\n  {topic + ':':<11}{value}" for topic, value in summary.items()))
    return Prepared(model, root, fp8)


def _refuse_sharded_model(model: nn.Module) -> None:
    if any(isinstance(weight, DTensor) or hasattr(weight, "_fsdp_flattened") for weight in model.parameters()):
        raise ValueError(
            f"This {type(model).__name__} is sharded already, by an earlier trainer or by from_pretrained's "
            "distributed_config. Use that trainer again, or load the model afresh and pass fsdp=True."
        )


def _main_dtype(model: nn.Module) -> str:
    sizes = Counter[str]()
    for weight in model.parameters():
        sizes[dtype_name(weight.dtype)] += whole_shape(weight).numel()
    return sizes.most_common(1)[0][0] if sizes else "no"
