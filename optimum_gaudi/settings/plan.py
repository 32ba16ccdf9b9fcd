"""The arguments on which a job's memory depends."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch

from . import DeviceSettings, Settings
from .fsdp import FsdpOptions
from .resolve import fp8_recipe

if TYPE_CHECKING:
    from ..training_args import GaudiArgumentsMixin

Section = Mapping[str, object]


@dataclass(frozen=True)
class ZeroOptions:
    """Of a DeepSpeed config, with DeepSpeed's defaults. Sizes count values."""

    stage: int
    dtype: torch.dtype
    offloads_optimizer: bool
    offloads_weights: bool
    contiguous_gradients: bool
    reduce_bucket: int
    persistent: int  # a weight of up to this size is never partitioned
    live: int  # the most that stays gathered, because it was fetched early or will be used again soon
    sub_group: int

    @classmethod
    def from_config(cls, config: Section, mixed_precision: str, width: int) -> "ZeroOptions":
        """`width` is the model's hidden size, from which transformers fills in "auto"."""
        zero = cast(Section, config.get("zero_optimization", {}))

        def size(key: str, default: float, auto: float | None = None) -> int:
            value = zero.get(key, zero.get(key.removeprefix("stage3_"), default))
            return int(auto or default) if value == "auto" else int(cast(float, value))

        def offloads(part: str) -> bool:
            return cast(Section, zero.get(f"offload_{part}") or {}).get("device", "none") != "none"

        def enabled(name: str) -> bool:
            value = cast(Section, config.get(name, {})).get("enabled", False)
            return mixed_precision == name if value == "auto" else bool(value)

        stage = size("stage", 0)
        return cls(
            stage=stage,
            dtype=torch.bfloat16 if enabled("bf16") else torch.float16 if enabled("fp16") else torch.float32,
            offloads_optimizer=offloads("optimizer"),
            offloads_weights=offloads("param") and stage == 3,
            contiguous_gradients=bool(zero.get("contiguous_gradients", True)),
            reduce_bucket=size("reduce_bucket_size", 5e8, width**2),
            persistent=size("stage3_param_persistence_threshold", 1e5, 10 * width),
            live=max(size("stage3_max_live_parameters", 1e9), size("stage3_max_reuse_distance", 1e9) // 2),
            sub_group=size("sub_group_size", 1e9),
        )


@dataclass(frozen=True)
class PlanSettings(Settings):
    world_size: int
    on_gaudi: bool
    device: DeviceSettings
    fsdp: FsdpOptions | None  # None on one rank
    deepspeed: Section | None
    tensor_parallel_size: int
    context_parallel_size: int
    mixed_precision: str
    fp8: bool
    fp8_frozen_weights: bool
    fp8_excluded: tuple[str, ...]
    minimize_memory: bool
    chunks_loss: bool
    gradient_accumulation_steps: int
    memory_budget: float | str | None
    async_save: bool
    save_only_model: bool

    @classmethod
    def of(cls, args: "GaudiArgumentsMixin", device: DeviceSettings, world_size: int, on_gaudi: bool) -> "PlanSettings":
        plugin = args.deepspeed_plugin
        return cls.read(
            args,
            world_size=world_size,
            on_gaudi=on_gaudi,
            device=device,
            fsdp=FsdpOptions.read(args) if world_size > 1 else None,
            deepspeed=args.deepspeed if plugin is None else plugin.deepspeed_config,
            fp8_excluded=fp8_recipe(args).exclude_modules,
            chunks_loss=args.chunked_loss is not False and not args.label_smoothing_factor,
        )
