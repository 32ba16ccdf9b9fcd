"""Flags that every example takes. A script adds its own by subclassing."""

import logging
import re
from argparse import SUPPRESS, Namespace
from copy import copy
from dataclasses import Field, dataclass, fields, make_dataclass
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser, set_seed
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiTrainingArguments
from optimum_gaudi.messages import did_you_mean

logger = logging.getLogger("examples")

NO_EFFECT = "No effect: "


def no_effect(reason: str) -> Any:
    """Declare an optimum-habana flag that is accepted and answered with the reason why it does nothing."""
    return HfArg(default=None, help=f"{NO_EFFECT}{reason}.", metadata={"nargs": "?", "const": True})


@dataclass
class ModelArguments:
    # No `use_cache` here: TrainingArguments owns that flag, and a second one breaks the parser.
    model_name_or_path: str = HfArg(help="A model on the Hub, or a local folder.")
    tokenizer_name: str | None = HfArg(default=None, help="The tokenizer, if it is not the model's.")
    model_revision: str = HfArg(default="main", help="A branch, tag or commit of the model.")
    cache_dir: str | None = HfArg(default=None, help="Where downloaded models are kept.")
    trust_remote_code: bool = HfArg(default=False, help="Allow the model's repository to run its own code.")
    dtype: str | None = HfArg(
        default=None,
        aliases=["--torch_dtype"],
        help="The weights' format. Default: float32, but bfloat16 for weights under adapters on an accelerator.",
        metadata={"choices": ["auto", "bfloat16", "float32"]},
    )
    low_cpu_mem_usage: bool | None = no_effect("transformers always loads weights without a second copy")
    attn_softmax_bf16: bool | None = no_effect("the stock model's attention chooses the precision of its softmax")
    use_fused_rope: bool | None = no_effect("the stock model computes its own rotary embeddings")

    def __post_init__(self) -> None:
        for flag in ("model_name_or_path", "tokenizer_name"):
            name = getattr(self, flag)
            if name and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(name).exists():
                raise SystemExit(
                    f"--{flag} {name} is neither a folder nor a name on the Hub. Give a folder's path from "
                    f"{Path.cwd()}, or a name such as HuggingFaceTB/SmolLM2-135M."
                )


@dataclass
class DataArguments:
    dataset_name: str | None = HfArg(default=None, help="A data set on the Hub.")
    dataset_config_name: str | None = HfArg(default=None, help="The configuration of that data set.")
    train_file: str | None = HfArg(default=None, help="A local file to train on.")
    validation_file: str | None = HfArg(default=None, help="A local file to evaluate on.")
    encoding: str | None = HfArg(
        default=None, help="The files' encoding, such as cp1251. Default: UTF-8, UTF-16 or Windows-1252, as found."
    )
    validation_split_percentage: float = HfArg(default=0, help="Percent of the training rows to hold out instead.")
    max_train_samples: int | None = HfArg(default=None, help="Train on the first rows only.")
    max_eval_samples: int | None = HfArg(default=None, help="Evaluate on the first rows only.")

    def __post_init__(self) -> None:
        if not (self.dataset_name or self.train_file or self.validation_file):
            raise SystemExit("No data was given. Pass --dataset_name or --train_file.")
        if self.dataset_name and self.train_file:
            raise SystemExit(f"Both --dataset_name {self.dataset_name} and --train_file were given. Keep one.")
        if self.dataset_config_name and not self.dataset_name:
            raise SystemExit(f"--dataset_config_name {self.dataset_config_name} needs --dataset_name.")
        if not 0 <= self.validation_split_percentage < 100:
            raise SystemExit(
                f"--validation_split_percentage is {self.validation_split_percentage:g}. Pass 0 or more, below 100."
            )
        for flag in ("max_train_samples", "max_eval_samples"):
            if (limit := getattr(self, flag)) is not None and limit < 1:
                raise SystemExit(f"--{flag} {limit} leaves no rows. Pass 1 or more.")


class Parser(HfArgumentParser):
    def parse_known_args(
        self, args: list[str] | None = None, namespace: Namespace | None = None
    ) -> tuple[Namespace, list[str]]:
        """Refuse a misspelt flag before a group can complain that the flag is missing."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            guess = did_you_mean(unknown[0].partition("=")[0], (f"--{name}" for name in vars(parsed)))
            self.error(f"{' '.join(unknown)} is not understood. {guess or '--help lists the options.'}")
        return parsed, unknown

    def format_help(self) -> str:
        """The script's own flags first: the training flags run to hundreds of lines."""
        *groups, training = self.dataclass_types
        shared = {flag.name for flag in (*fields(ModelArguments), *fields(DataArguments))}
        flags = [flag for group in groups for flag in fields(group)]
        sections = {
            "Flags of this script": [flag for flag in flags if flag.name not in shared],
            "Model and data flags": [flag for flag in flags if flag.name in shared],
            "Training flags": list(fields(training)),
        }
        return self.format_usage() + "".join(help_section(title, part) for title, part in sections.items() if part)


def help_section(title: str, flags: list[Field[object]]) -> str:
    section = make_dataclass("Section", [(flag.name, flag.type, copy(flag)) for flag in flags], kw_only=True)
    text = HfArgumentParser(section, usage=SUPPRESS, add_help=False).format_help()
    return "\n" + text.replace("options:", f"{title}:", 1)


def start_logging(args: GaudiTrainingArguments) -> None:
    """Let the examples' messages through on rank 0 only, so that each is printed once."""
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO if args.process_index == 0 else logging.ERROR)


def parse_arguments(
    *groups: type, training: type = GaudiTrainingArguments, predicts: bool = False, argv: list[str] | None = None
) -> tuple[Any, ...]:
    """Parse the command line into one object per group, then the training arguments; start logging and seed."""
    parser = Parser([*groups, training], usage="%(prog)s --model_name_or_path MODEL [options]")
    *parsed, args = parser.parse_args_into_dataclasses(argv)
    if not (args.do_train or args.do_eval or (predicts and args.do_predict)):
        parser.error("there is nothing to do: pass --do_train, --do_eval or both")
    if args.resume_from_checkpoint and not args.do_train:
        parser.error("--resume_from_checkpoint continues training: pass --do_train too")
    start_logging(args)
    for group in parsed:
        for flag in fields(group):
            text = flag.metadata.get("help", "")
            if text.startswith(NO_EFFECT) and getattr(group, flag.name) is not None:
                logger.warning("--%s has no effect: %s", flag.name, text.removeprefix(NO_EFFECT))
    set_seed(args.seed)
    return *parsed, args
