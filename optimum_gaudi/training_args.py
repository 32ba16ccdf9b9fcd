"""The training arguments: stock's fields and ours."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeVar, cast

from transformers import Seq2SeqTrainingArguments, TrainingArguments

from . import ranks
from .internals.names import NAMES, check_names
from .internals.pretrained import choose_device_again
from .settings.files import require_count
from .settings.old_flags import OldArguments, follow_assignment
from .settings.resolve import after_connecting, before_connecting

T = TypeVar("T")

if TYPE_CHECKING:  # the mixin is always combined with a TrainingArguments class
    _Arguments = TrainingArguments
else:
    _Arguments = OldArguments


def option(default: T, help: str) -> T:
    return field(default=default, metadata={"help": help})


def switch(help: str) -> bool | None:
    """A flag that can be left to the trainer (`None`), and that works bare on a command line."""
    return field(default=None, metadata={"help": help, "nargs": "?", "const": True})


@dataclass
class GaudiArgumentsMixin(_Arguments):
    """Adds the Gaudi fields to any `TrainingArguments` subclass: `class Config(GaudiArgumentsMixin, SFTConfig)`.

    It also accepts the arguments of optimum-habana and transformers 4 that stock has dropped. Building the arguments
    chooses the device and connects the ranks, so every rank must do it. docs/arguments.md explains each field.
    """

    if TYPE_CHECKING:  # what these two of stock's fields hold once the arguments are built
        output_dir: str = ""
        fsdp: bool | str | None = None  # type: ignore[assignment]

    use_habana: bool | None = switch("Run on the HPU. By default it is used if there is one. `use_cpu` wins.")
    gaudi_config_name: str | None = option(None, "A gaudi_config.json: its path, folder or name on the Hub.")
    fp8: bool = option(False, "Train the model's linear layers and experts in FP8.")
    fp8_config: dict[str, Any] | str | None = option(None, "FP8 recipe fields and modules to leave out: dict or JSON.")
    tensor_parallel_size: int = option(1, "With fsdp, the ranks that share each layer's matrix products.")
    context_parallel_size: int = option(1, "The ranks that read the same batch, and share the positions of its rows.")
    use_zero3_leaf_promotion: bool = option(False, "With ZeRO-3, gather each block's weights together.")
    skip_padding: bool | None = switch("Leave out a decoder's padding. By default on where known to be safe.")
    chunked_loss: bool | None = switch("Skip unlabelled logits. By default on if no other code can read them.")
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

    use_fused_kernels: bool = option(True, "Use Intel's fused kernels where they fit.")
    attn_implementation: str | None = option(None, "gaudi_fused_sdpa, sdpa or eager. By default FusedSDPA on an HPU.")
    flash_attention_causal_mask: bool = option(False, "Use FusedSDPA's causal mode for right-padded batches too.")
    flash_attention_recompute: bool | None = switch("Recompute attention in backward. On by default.")
    flash_attention_fast_softmax: bool = option(False, "Use FusedSDPA's faster, less exact softmax.")
    flash_attention_fp8: bool = option(False, "With fp8, run attention in FP8 too. Needs a Gaudi3.")
    minimize_memory: bool = option(
        False, "With fp8, keep no FP8 copy of the weights. Always so where they are sharded."
    )
    sdp_on_bf16: bool = option(False, "Let torch's unfused attention sum in bf16.")

    torch_compile: bool | None = switch("Compile the model's blocks. By default on for an HPU in eager mode.")  # type: ignore[assignment]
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

    async_save: bool = option(False, "Write checkpoints while training goes on, from a copy in host memory.")
    balance_steps: bool | None = switch(
        "Spread each step's examples evenly over the ranks, in the fewest passes. By default on where known to be safe."
    )
    fp8_frozen_weights: bool = option(False, "Store and gather the blocks' frozen matrices in FP8, which rounds them.")
    memory_budget: float | str | None = option(
        None, "A share of the card (0.85) or a size (80GiB) to spend on less recomputing and gathering."
    )

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        # Without the decorator, a class that only combines two bases would take just this mixin's fields.
        if GaudiArgumentsMixin in cls.__bases__ and not vars(cls).get("__annotations__"):
            dataclass(cls)

    def __post_init__(self) -> None:
        check_names(NAMES)
        check_counts(self)
        before_connecting(self)
        super().__post_init__()
        after_connecting(self)

    if not TYPE_CHECKING:  # with this method, mypy would let a mistyped field be set

        def __setattr__(self, name: str, value: object) -> None:
            follow_assignment(self, name, value)
            super().__setattr__(name, value)

    def _process_fsdp_args(self) -> None:
        """The trainer shards the model itself, so accelerate gets no FSDP plugin."""


@dataclass
class GaudiTrainingArguments(GaudiArgumentsMixin, TrainingArguments):
    """`TrainingArguments` with the fields of `GaudiArgumentsMixin`. Stock's fields keep their order."""


@dataclass
class GaudiSeq2SeqTrainingArguments(GaudiArgumentsMixin, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` with the fields of `GaudiArgumentsMixin`."""


def add_gaudi_fields(plain: TrainingArguments) -> None:
    """Give plain `TrainingArguments` the Gaudi fields, at their defaults."""
    if isinstance(plain, GaudiArgumentsMixin):
        return
    for added in fields(GaudiArgumentsMixin):
        vars(plain).setdefault(added.name, added.default)
    args, was_on_cpu = cast(GaudiArgumentsMixin, plain), plain.use_cpu
    before_connecting(args)
    if args.use_cpu != was_on_cpu or args.world_size < ranks.launched_ranks():
        args.dataloader_pin_memory &= not args.use_cpu
        choose_device_again(args)
    after_connecting(args)


def check_counts(args: GaudiArgumentsMixin) -> None:
    for name, kind in GaudiArgumentsMixin.__annotations__.items():
        value, default = getattr(args, name), getattr(GaudiArgumentsMixin, name)
        if kind in (int, int | None) and value != default:
            require_count(value, name, minimum=0 if default == 0 else 1)  # where 0 is the default, it means "off"
