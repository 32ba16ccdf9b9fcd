"""Training arguments for a job that is only planned. They choose no device and connect no ranks."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from transformers import HfArgumentParser
from transformers.training_args import OptimizerNames

from ..layouts.optimizers import require_step_after_backward
from ..messages import did_you_mean
from ..training_args import GaudiTrainingArguments, check_counts
from .files import read_settings, require_count
from .old_flags import translate
from .resolve import settle


@dataclass
class OfflineArguments(GaudiTrainingArguments):
    def __post_init__(self) -> None:
        check_counts(self)
        for name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
            require_count(getattr(self, name), name, 1)
        if self.deepspeed is not None:
            self.deepspeed = read_settings(self.deepspeed, "deepspeed")
        translate(self)
        if self.activation_checkpointing is None:
            self.activation_checkpointing = bool(self.gradient_checkpointing)
        kwargs = self.activation_checkpointing_kwargs or self.gradient_checkpointing_kwargs
        self.activation_checkpointing_kwargs = read_settings(kwargs, "activation_checkpointing_kwargs")
        if self.bf16 and self.fp16:
            raise ValueError("bf16 and fp16 are both set. Keep one of them.")
        self.mixed_precision = "bf16" if self.bf16 else "fp16" if self.fp16 else "no"
        self.deepspeed_plugin = None
        require_step_after_backward(OptimizerNames(self.optim).value)
        settle(self, on_hpu=True)


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See gaudi-plan --help.")


def parse(own: argparse.ArgumentParser, words: Sequence[str]) -> tuple[argparse.Namespace, OfflineArguments]:
    """The values of a command's `own` flags, and the training arguments."""
    parser = _Parser(OfflineArguments, parents=[own], add_help=False, allow_abbrev=False)  # type: ignore[arg-type]
    if unknown := parser.parse_known_args(words)[1]:
        known = (word.strip("[]") for word in parser.format_usage().split() if word.startswith("[--"))
        cure = did_you_mean(unknown[0].partition("=")[0], known) or "It takes the training flags, and those of --help."
        raise ValueError(f"{unknown[0]} is no flag of this command. {cure}")
    args, options = parser.parse_args_into_dataclasses(list(words), look_for_args_file=False)
    return options, args
