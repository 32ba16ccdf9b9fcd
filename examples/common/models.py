"""Load a model and its tokenizer."""

from typing import Any

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from optimum_gaudi import from_pretrained

from .arguments import ModelArguments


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
    return from_pretrained(model_class, source.model_name_or_path, **hub_options(source), **options)
