"""Load a model and its tokenizer."""

from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from optimum_gaudi import from_pretrained

from .arguments import ModelArguments, logger


def hub_options(source: ModelArguments) -> dict[str, Any]:
    return {
        "revision": source.model_revision,
        "cache_dir": source.cache_dir,
        "trust_remote_code": source.trust_remote_code,
    }


def load_tokenizer(source: ModelArguments) -> PreTrainedTokenizerBase:
    name = source.tokenizer_name or source.model_name_or_path
    tokenizer = AutoTokenizer.from_pretrained(name, **hub_options(source))
    if tokenizer.pad_token is None:
        # Padding is masked, so any token will do, and an existing one keeps the embedding's size.
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_model(model_class: type, source: ModelArguments, **options: Any) -> PreTrainedModel:
    """Call this after the training arguments exist: they decide whether only rank 0 reads the weights."""
    if source.dtype:
        options["dtype"] = source.dtype if source.dtype == "auto" else getattr(torch, source.dtype)
    return from_pretrained(model_class, source.model_name_or_path, **hub_options(source), **options)


def load_for_full_training(model_class: type, source: ModelArguments, **options: Any) -> PreTrainedModel:
    """In float32, because a bf16 weight rounds small updates away. --bf16 still computes in bf16."""
    return load_model(model_class, source, dtype=torch.float32, **options)


def load_config(source: ModelArguments) -> PreTrainedConfig:
    return AutoConfig.from_pretrained(source.model_name_or_path, **hub_options(source))


def longest_input(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(tokenizer.model_max_length, positions or tokenizer.model_max_length)


def fit_length(flag: str, length: int, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> int:
    """Lower a length flag to what the model can take."""
    if length < (least := tokenizer.num_special_tokens_to_add(pair=True) + 2):
        raise SystemExit(f"--{flag} {length} leaves no room for text. Pass {least} or more.")
    if length > (limit := longest_input(tokenizer, config)):
        logger.warning("--%s %d is more than the model takes, so %d is used.", flag, length, limit)
    return min(length, limit)
