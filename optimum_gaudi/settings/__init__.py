"""From the user's arguments to the frozen settings that the parts get. No part sees the arguments themselves."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:  # GaudiConfig is in this package, and must load without torch
    from accelerate.utils import DeepSpeedPlugin
    from transformers import TrainingArguments

    from .fsdp import FsdpOptions


@dataclass(frozen=True)
class Settings:
    """A slice of the training arguments. Each field has the name of the argument that it copies."""

    @classmethod
    def read(cls, args: TrainingArguments, **derived: object) -> Self:
        return cls(**{own.name: getattr(args, own.name) for own in fields(cls) if own.name not in derived}, **derived)


@dataclass(frozen=True)
class HpuSettings(Settings):
    """The options that only an HPU acts on."""

    disable_tensor_cache_hpu_graphs: bool
    flash_attention_causal_mask: bool
    flash_attention_fast_softmax: bool
    flash_attention_fp8: bool
    flash_attention_recompute: bool | None
    max_hpu_graphs: int | None
    pipelining_fwd_bwd: bool
    use_hpu_graphs_for_inference: bool
    use_hpu_graphs_for_training: bool
    use_lazy_mode: bool | None


@dataclass(frozen=True)
class DeviceSettings(HpuSettings):
    attn_implementation: str | None
    use_fused_kernels: bool
    non_blocking_data_copy: bool
    # What a device may refuse, or must allow for.
    activation_checkpointing_kwargs: dict[str, object] | None
    deepspeed: bool
    fp8: bool
    fp16: bool
    fsdp: bool
    gradient_accumulation_steps: int
    optim: str
    torch_compile: bool | None


@dataclass(frozen=True)
class LayoutSettings(Settings):
    fsdp: FsdpOptions | None
    tensor_parallel_size: int
    context_parallel_size: int
    deepspeed_plugin: DeepSpeedPlugin | None
    use_zero3_leaf_promotion: bool
    fp8_frozen_weights: bool
    mixed_precision: str


@dataclass(frozen=True)
class CompileSettings(Settings):
    torch_compile: bool | None
    torch_compile_backend: str | None
    torch_compile_mode: str | None
    use_regional_compilation: bool | None
    compile_dynamic: bool | None
    cache_size_limit: int | None
    allow_unspec_int_on_nn_module: bool | None


@dataclass(frozen=True)
class BatchSettings(Settings):
    balance_steps: bool | None
    skip_padding: bool | None
    chunked_loss: bool | None
    shape_buckets: list[int] | bool | None
    use_liger_kernel: bool
    mixed_precision: str
