"""Language models that start from a checkpoint, or from a configuration with random weights."""

from dataclasses import dataclass

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.hf_argparser import HfArg

from .arguments import ModelArguments, logger
from .models import hub_options, load_for_full_training


@dataclass
class ScratchArguments(ModelArguments):
    model_name_or_path: str | None = HfArg(default=None, help="A model on the Hub or a folder. Omit it to start anew.")
    config_name: str | None = HfArg(default=None, help="The configuration, if it is not the model's.")
    model_type: str | None = HfArg(default=None, help="Start from this architecture's defaults, such as gpt2.")
    config_overrides: str | None = HfArg(default=None, help="Changes to the configuration: n_embd=64,n_layer=2")

    def __post_init__(self) -> None:
        super().__post_init__()
        named = self.config_name or self.model_name_or_path
        if not (named or self.model_type):
            raise SystemExit("No model was given. Pass --model_name_or_path, --config_name or --model_type.")
        if named and self.model_type:
            raise SystemExit(f"--model_type {self.model_type} and {named} each give a configuration. Keep one.")
        if self.model_type and self.model_type not in CONFIG_MAPPING:
            raise SystemExit(f"--model_type {self.model_type} is unknown. Use the model_type of a config.json.")
        if not (self.model_name_or_path or self.tokenizer_name):
            raise SystemExit("A model that starts from random weights has no tokenizer. Pass --tokenizer_name.")


def make_config(source: ScratchArguments) -> PreTrainedConfig:
    if source.model_type:
        config = AutoConfig.for_model(source.model_type)
    else:
        config = AutoConfig.from_pretrained(source.config_name or source.model_name_or_path, **hub_options(source))
    if source.config_overrides:
        try:
            config.update_from_string(source.config_overrides)
        except (TypeError, ValueError) as error:
            raise SystemExit(
                f"--config_overrides {source.config_overrides} cannot be applied ({error}). "
                "Write key=value pairs with commas between them, using the keys of the model's config.json."
            ) from error
    return config


def make_model(
    model_class: type, source: ScratchArguments, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    if source.model_name_or_path:
        model = load_for_full_training(model_class, source, config=config)
    else:
        dtype = torch.bfloat16 if source.dtype == "bfloat16" else torch.float32
        model = model_class.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
        logger.info("The model starts from random weights.")
    if len(tokenizer) > (rows := config.get_text_config().vocab_size):
        logger.warning("The embeddings grow from %d to the tokenizer's %d tokens.", rows, len(tokenizer))
        model.resize_token_embeddings(len(tokenizer))
    return model
