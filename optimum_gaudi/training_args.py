"""The training arguments: stock's fields, ours, and their validation."""

import os
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import torch
from transformers import Seq2SeqTrainingArguments, TrainingArguments
from transformers.utils import is_torch_hpu_available, is_torch_xla_available

from . import ranks
from .compat.flags import OldArguments, translate
from .config_files import require_count
from .devices import device_for
from .devices.xla import start_spmd
from .fp8.recipe import Recipe
from .messages import say
from .sharding import zero
from .sharding.options import fsdp_options, normalize_fsdp
from .sharding.pretrained import LoadingPlan, announce

if TYPE_CHECKING:
    _Arguments = TrainingArguments
else:
    _Arguments = OldArguments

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
    gaudi_config_name: str | None = option(None, "A gaudi_config.json: its path, folder or name on the Hub.")
    fp8: bool = option(False, "Train the model's linear layers in FP8.")
    fp8_config: dict[str, Any] | str | None = option(None, "FP8 recipe fields and modules to leave out: dict or JSON.")
    tensor_parallel_size: int = option(1, "With fsdp, the ranks that share each layer's matrix products.")
    context_parallel_size: int = option(1, "With fsdp, the ranks that share one sequence. CUDA only.")
    use_zero3_leaf_promotion: bool = option(False, "With ZeRO-3, gather each block's weights together.")
    skip_padding: bool | None = switch("Repack causal-LM batches. By default on where the result stays the same.")
    chunked_loss: bool | None = switch("Head and loss on labelled positions only, in chunks. The same default.")
    shape_buckets: list[int] | None = option(
        None, "Lengths to pad batches up to, or 0 for none. By default automatic on devices that compile per shape."
    )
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
        _settle(self)
        super().__post_init__()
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
    was_on_cpu = args.use_cpu
    _settle(args)
    if args.use_cpu != was_on_cpu or args.world_size < ranks.launched_ranks():
        vars(args).pop("_setup_devices", None)
        args.dataloader_pin_memory &= not args.use_cpu
        args.device  # noqa: B018  (connects the ranks)
    _announce(args)


def _settle(args: Any) -> None:
    """What must be decided before stock's own set-up connects the ranks."""
    ranks.adopt_mpi_variables()
    translate(args)
    _choose_device(args)
    prefers_version_1 = is_torch_hpu_available() and not args.use_cpu and args.tensor_parallel_size == 1
    args.fsdp, args.fsdp_config = normalize_fsdp(args.fsdp, args.fsdp_config, prefers_version_1)
    _validate(args)
    if args.deepspeed:
        zero.check_launch()


def _validate(args: Any) -> None:
    for name, kind in GaudiArgumentsMixin.__annotations__.items():
        value, default = getattr(args, name), getattr(GaudiArgumentsMixin, name)
        if kind in (int, int | None) and value != default:
            require_count(value, name, int(default != 0))
    if isinstance(args.shape_buckets, list | tuple):
        for length in args.shape_buckets:
            require_count(length, "shape_buckets", 0)
        args.shape_buckets = sorted(filter(None, args.shape_buckets))
    elif args.shape_buckets not in (None, True, False):
        raise ValueError(f"shape_buckets={args.shape_buckets!r} is not a list of lengths. Pass one, as in [128, 512].")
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
    options = fsdp_options(args)
    if options and options.activation_checkpointing:
        args.activation_checkpointing = True
    if args.context_parallel_size > 1 and (args.use_cpu or not torch.cuda.is_available()):
        raise ValueError(
            f"context_parallel_size={args.context_parallel_size} needs torch's ring attention, which has kernels for "
            "CUDA only. Drop it; for long sequences use activation_checkpointing and tensor_parallel_size."
        )
    for name in ("tensor_parallel_size", "context_parallel_size"):
        size = getattr(args, name)
        if size > 1 and (options is None or options.version == 1):
            raise ValueError(f"{name}={size} works on top of FSDP version 2. Pass fsdp=True, and no version of 1.")
    if args.context_parallel_size > 1 and (args.tensor_parallel_size > 1 or (options and options.hybrid)):
        raise ValueError("context_parallel_size does not go with tensor parallelism or hybrid sharding. Keep one.")
    if args.fsdp and args.parallelism_config is not None:
        raise ValueError(
            "parallelism_config does not go with fsdp here, as the trainer builds the mesh. Use tensor_parallel_size, "
            "context_parallel_size or fsdp='hybrid_shard'."
        )


def _choose_device(args: Any) -> None:
    hpu = not args.use_cpu and is_torch_hpu_available()
    if is_torch_xla_available() and (args.use_cpu or hpu or args.use_habana):
        raise RuntimeError(
            f"This run is meant for the {'CPU' if args.use_cpu else 'HPU'}, but transformers always takes XLA once "
            "torch_xla is installed. Set USE_TORCH_XLA=0 before Python starts."
        )
    if args.use_cpu:
        return
    if args.use_habana and not hpu:
        raise RuntimeError(
            "use_habana=True, but there is no HPU: the Gaudi software (habana_frameworks) is not installed or sees "
            "no card (gaudi-doctor says which). Run in Intel's Gaudi image, or add use_cpu=True (--use_cpu) to "
            "rehearse on the CPU."
        )
    if hpu:
        args.use_cpu = args.use_habana is False
    elif is_torch_xla_available():
        start_spmd()
    elif not torch.accelerator.is_available() and (
        "LOCAL_RANK" in os.environ or ranks.launched_ranks() > 1 or args.bf16 or args.bf16_full_eval
    ):
        args.use_cpu = True  # without it, stock lets each CPU rank train alone, and refuses bf16


def _announce(args: Any) -> None:
    device = device_for(args)
    device.check_arguments()
    for name in ("tensor_parallel_size", "context_parallel_size"):
        if device.count % (size := getattr(args, name)):
            raise ValueError(
                f"{name}={size} does not divide this job's {device.count} device(s). Choose a divisor, or start a "
                f"multiple of {size} ranks: gaudi-spawn --world_size {size} script.py"
            )
    options, plugin, on_cpu = fsdp_options(args), args.deepspeed_plugin, args.device.type == "cpu"
    if plugin is not None and on_cpu:
        zero.connect_on_cpu()
    zero3 = plugin.hf_ds_config if plugin is not None and plugin.zero_stage == 3 else None
    if args.use_zero3_leaf_promotion and zero3 is None:
        say("use_zero3_leaf_promotion has no effect without DeepSpeed ZeRO-3.")
    announce(LoadingPlan(bool(zero3 or (options and options.rank_zero_loading)), on_cpu, zero3))
