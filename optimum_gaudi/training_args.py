"""The training arguments: stock's fields, ours, and their validation."""

import os
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import torch
from transformers import Seq2SeqTrainingArguments, TrainingArguments
from transformers.utils import is_torch_hpu_available

from . import ranks
from .config_files import require_count
from .devices import device_for
from .fp8.recipe import Recipe
from .messages import say
from .sharding.options import fsdp_options, normalize_fsdp
from .sharding.pretrained import announce

if TYPE_CHECKING:
    _Arguments = TrainingArguments
else:
    _Arguments = object

_FP8_OPTIONS = ("fp8_config", "flash_attention_fp8", "minimize_memory")
_COMPILE_OPTIONS = (
    "allow_unspec_int_on_nn_module",
    "cache_size_limit",
    "compile_dynamic",
    "compile_from_sec_iteration",
    "use_regional_compilation",
)


def option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def switch(help: str) -> Any:
    """A flag that can be left to the trainer (`None`), and that works bare on a command line."""
    return field(default=None, metadata={"help": help, "nargs": "?", "const": True})


@dataclass
class GaudiArgumentsMixin(_Arguments):  # type: ignore[misc, valid-type]
    """Adds the Gaudi fields to any `TrainingArguments` subclass: `class Config(GaudiArgumentsMixin, SFTConfig)`."""

    use_habana: bool | None = switch("Run on the HPU. By default it is used if there is one. `use_cpu` wins.")
    fp8: bool = option(False, "Train the model's linear layers in FP8.")
    fp8_config: dict[str, Any] | str | None = option(None, "FP8 recipe fields and modules to leave out: dict or JSON.")
    throughput_warmup_steps: int = option(0, "First steps of a run that are left out of the rates.")
    adjust_throughput: bool = option(False, "Leave logging, evaluation and saving out of the rates.")

    use_lazy_mode: bool | None = switch("Insist on lazy or eager mode. PT_HPU_LAZY_MODE is what sets it.")
    pipelining_fwd_bwd: bool = option(False, "In lazy mode, launch the forward pass before backward is recorded.")
    use_hpu_graphs_for_training: bool = option(False, "In lazy mode, replay recorded training steps.")
    use_hpu_graphs_for_inference: bool = option(False, "In lazy mode, replay recorded evaluation steps.")
    max_hpu_graphs: int | None = option(None, "The most HPU graphs to keep.")
    disable_tensor_cache_hpu_graphs: bool = option(False, "Do not keep the inner tensors of HPU graphs.")
    non_blocking_data_copy: bool = option(False, "Copy training batches to the device without waiting.")

    use_fused_kernels: bool = option(True, "Use Intel's fused attention, RMSNorm, AdamW and clipping where they fit.")
    attn_implementation: str | None = option(None, "gaudi_fused_sdpa, sdpa or eager. By default FusedSDPA on an HPU.")
    flash_attention_causal_mask: bool = option(False, "Use FusedSDPA's causal mode for right-padded batches too.")
    flash_attention_recompute: bool | None = switch("Recompute attention in backward. On by default.")
    flash_attention_fast_softmax: bool = option(False, "Use FusedSDPA's faster, less exact softmax.")
    flash_attention_fp8: bool = option(False, "With fp8, run attention in FP8 too. Needs a Gaudi3.")
    minimize_memory: bool = option(False, "With fp8, cast weights again in backward instead of keeping a copy.")
    sdp_on_bf16: bool = option(False, "Let torch's unfused attention sum in bf16.")

    use_regional_compilation: bool | None = switch("With torch_compile, compile block by block. On by default.")
    compile_dynamic: bool | None = switch("Compile for dynamic shapes. Off by default.")
    compile_from_sec_iteration: bool = option(False, "Run the first step uncompiled.")
    cache_size_limit: int | None = option(None, "The most compilations of one function. 64 by default.")
    allow_unspec_int_on_nn_module: bool | None = switch("The dynamo setting of that name.")

    profiling_steps: int = option(0, "Training steps to write to a trace in output_dir/profile.")
    profiling_warmup_steps: int = option(0, "Training steps to run before the trace.")
    profiling_steps_eval: int = option(0, "Evaluation steps to write to a trace.")
    profiling_warmup_steps_eval: int = option(0, "Evaluation steps to run before the trace.")
    profiling_record_shapes: bool = option(True, "Put tensor shapes in the traces.")
    profiling_with_stack: bool = option(False, "Put Python stacks in the traces.")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Without the decorator, a class that only combines two bases would take just this mixin's fields.
        if GaudiArgumentsMixin in cls.__bases__ and not vars(cls).get("__annotations__"):
            dataclass(cls)

    def __post_init__(self) -> None:
        self.fsdp, self.fsdp_config = normalize_fsdp(self.fsdp, self.fsdp_config)
        _validate(self)
        _choose_device(self)
        super().__post_init__()
        device_for(self).check_arguments()
        _announce(self)

    def _process_fsdp_args(self) -> None:
        """The trainer shards the model itself, so accelerate gets no FSDP plugin."""


@dataclass
class GaudiTrainingArguments(GaudiArgumentsMixin, TrainingArguments):
    """`TrainingArguments` with the Gaudi fields."""


@dataclass
class GaudiSeq2SeqTrainingArguments(GaudiArgumentsMixin, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` with the Gaudi fields."""


def adopt(args: Any) -> None:
    """Give plain `TrainingArguments` the Gaudi fields, at their defaults."""
    if isinstance(args, GaudiArgumentsMixin):
        return
    for added in fields(GaudiArgumentsMixin):
        vars(args).setdefault(added.name, added.default)
    args.fsdp, args.fsdp_config = normalize_fsdp(args.fsdp, args.fsdp_config)
    was_on_cpu = args.use_cpu
    _choose_device(args)
    if args.use_cpu != was_on_cpu:
        vars(args).pop("_setup_devices", None)
        args.dataloader_pin_memory = False
        args.device  # noqa: B018  (connects the ranks)
    device_for(args).check_arguments()
    _announce(args)


def _validate(args: Any) -> None:
    for added in fields(GaudiArgumentsMixin):
        value = getattr(args, added.name)
        if added.type is int or (added.type == int | None and value is not None):
            require_count(value, added.name, int(added.default is None))
    compiling = args.torch_compile or args.torch_compile_backend or args.torch_compile_mode
    for parent, on, children in (("fp8", args.fp8, _FP8_OPTIONS), ("torch_compile", compiling, _COMPILE_OPTIONS)):
        if not on and (idle := [name for name in children if getattr(args, name)]):
            say(f"These options have no effect without {parent}=True: {', '.join(idle)}.")
    Recipe.from_config(args.fp8_config)
    if isinstance(args.fp8_config, os.PathLike):
        args.fp8_config = os.fspath(args.fp8_config)
    if args.fsdp and args.deepspeed:
        raise ValueError("fsdp and deepspeed are both set, and each would shard the model. Keep one of them.")
    if args.fsdp and args.fp16:
        raise ValueError("fp16=True does not go with fsdp: its loss scaler sees only one rank's shard. Use bf16=True.")
    if (options := fsdp_options(args)) and options.activation_checkpointing:
        args.activation_checkpointing = True


def _choose_device(args: Any) -> None:
    if args.use_cpu:
        return
    hpu = is_torch_hpu_available()
    if args.use_habana and not hpu:
        raise RuntimeError(
            "use_habana=True, but there is no HPU: the Gaudi software (habana_frameworks) is not installed or sees "
            "no card. Run in Intel's Gaudi image, or add use_cpu=True (--use_cpu) to rehearse on the CPU."
        )
    if hpu:
        args.use_cpu = args.use_habana is False
    elif not torch.accelerator.is_available() and (ranks.launched_ranks() > 1 or args.bf16 or args.bf16_full_eval):
        args.use_cpu = True  # without it, stock lets each CPU rank train alone, and refuses bf16


def _announce(args: Any) -> None:
    options = fsdp_options(args)
    announce(rank_zero_loading=bool(options and options.rank_zero_loading), on_cpu=args.device.type == "cpu")
