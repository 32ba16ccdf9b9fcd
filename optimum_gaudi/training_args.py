"""The training arguments: stock's fields, ours, and their validation."""

import os
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import torch
from transformers import Seq2SeqTrainingArguments, TrainingArguments
from transformers.utils import is_torch_hpu_available

from . import ranks
from .config_files import require_count
from .fp8.recipe import Recipe
from .messages import say
from .sharding.options import fsdp_options, normalize_fsdp
from .sharding.pretrained import announce

if TYPE_CHECKING:
    _Arguments = TrainingArguments
else:
    _Arguments = object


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
    _announce(args)


def _validate(args: Any) -> None:
    require_count(args.throughput_warmup_steps, "throughput_warmup_steps", 0)
    if args.fp8_config is not None and not args.fp8:
        say("fp8_config has no effect while fp8 is off. Pass fp8=True to train in FP8.")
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
