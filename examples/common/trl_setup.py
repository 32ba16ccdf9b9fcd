"""The flags, the model and the adapter that the TRL examples share."""

from dataclasses import dataclass, fields

from peft import LoraConfig
from transformers import AutoModelForCausalLM, PreTrainedModel, TrainingArguments
from transformers.hf_argparser import HfArg

from .adapters import LoraArguments, checked_targets, layer_names
from .arguments import DataArguments, ModelArguments
from .models import load_for_full_training, load_model


@dataclass
class Source:
    # TRL's configs have --trust_remote_code themselves, so the other examples' ModelArguments would clash with them.
    model_name_or_path: str = HfArg(help="A model on the Hub, or a local folder.")


@dataclass
class ChatDataArguments(DataArguments):
    chat_prompt: bool = HfArg(default=False, help="Write text in the column `prompt` with the chat template too.")


@dataclass
class OptionalLora(LoraArguments):
    lora_dropout: float = HfArg(default=0.0, help="Dropout on an adapter's input.")
    lora_target_modules: list[str] | None = layer_names("Names of the layers to adapt, or all-linear")
    use_peft: bool = HfArg(default=False, help="Train a LoRA adapter instead of all weights.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag in fields(self):
            if not self.use_peft and getattr(self, flag.name) != flag.default:
                raise SystemExit(f"--{flag.name} needs an adapter, and all weights would be trained. Pass --use_peft.")


def load_policy(
    source: ModelArguments, lora: OptionalLora, args: TrainingArguments
) -> tuple[PreTrainedModel, LoraConfig | None]:
    """The model, and the adapter that TRL is to put on it."""
    if not lora.use_peft:
        return load_for_full_training(AutoModelForCausalLM, source), None
    if lora.lora_dropout and getattr(args, "disable_dropout", False):
        raise SystemExit(f"TRL would turn --lora_dropout {lora.lora_dropout:g} off. Pass --disable_dropout False too.")
    model = load_model(AutoModelForCausalLM, source)
    return model, LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.lora_rank,
        lora_alpha=lora.lora_alpha,
        lora_dropout=lora.lora_dropout,
        target_modules=checked_targets(model, "lora_target_modules", lora.lora_target_modules, dimensions=2),
    )
