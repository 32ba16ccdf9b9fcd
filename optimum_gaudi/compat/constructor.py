"""optimum-habana's ways of calling the trainer."""

import os
from typing import Any

from transformers import TrainingArguments

from ..messages import say
from .gaudi_config import GaudiConfig


def take_gaudi_config(positional: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """The Gaudi config, and the positional arguments in Trainer's order. Old keywords are translated in place."""
    if (tokenizer := keywords.pop("tokenizer", None)) is not None:
        if keywords.get("processing_class") not in (None, tokenizer):
            raise ValueError("tokenizer is the old name of processing_class, and both were given. Keep one.")
        keywords["processing_class"] = tokenizer
    if len(positional) > 1:
        args_come_later = "args" in keywords or any(isinstance(value, TrainingArguments) for value in positional[2:3])
        if args_come_later or isinstance(positional[1], GaudiConfig | str | os.PathLike):
            return positional[1], (positional[0], *positional[2:])
    return keywords.pop("gaudi_config", None), positional


def resolve_gaudi_config(given: Any, args: Any) -> GaudiConfig | None:
    if given is not None and args.gaudi_config_name:
        say(f"gaudi_config_name={args.gaudi_config_name} has no effect: the trainer was given a gaudi_config.")
    source = args.gaudi_config_name if given is None else given
    if isinstance(source, dict):
        return GaudiConfig(**source)
    return GaudiConfig.from_pretrained(source) if isinstance(source, str | os.PathLike) else source
