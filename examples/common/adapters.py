"""Put PEFT adapters on a model."""

from dataclasses import dataclass, field

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel
from transformers.hf_argparser import HfArg

from .arguments import logger


@dataclass
class AdapterArguments:
    peft_type: str = HfArg(default="lora", help="The kind of adapter.", metadata={"choices": ["lora"]})
    lora_rank: int = HfArg(default=8, help="The rank of each adapter.")
    lora_alpha: float = HfArg(default=16, help="An adapter's output is scaled by alpha / rank.")
    lora_dropout: float = HfArg(default=0.05, help="Dropout on an adapter's input.")
    lora_target_modules: list[str] | None = field(
        default=None, metadata={"help": "Names of the layers to adapt, or all-linear. Default: PEFT's choice."}
    )


def add_adapters(model: PreTrainedModel, adapter: AdapterArguments, task_type: str) -> PeftModel:
    targets = adapter.lora_target_modules
    all_linear = targets == ["all-linear"]
    if targets and not all_linear:
        check_targets(model, targets)
    config = LoraConfig(
        task_type=task_type,
        r=adapter.lora_rank,
        lora_alpha=adapter.lora_alpha,
        lora_dropout=adapter.lora_dropout,
        target_modules="all-linear" if all_linear else targets,
    )
    adapted = get_peft_model(model, config)
    trainable, total = adapted.get_nb_trainable_parameters()
    logger.info("LoRA trains %s of %s parameters.", f"{trainable:,}", f"{total:,}")
    return adapted


def check_targets(model: PreTrainedModel, targets: list[str]) -> None:
    """PEFT passes over a mistyped name as long as another one matches."""
    layers = [name for name, module in model.named_modules() if getattr(getattr(module, "weight", 0), "ndim", 0) > 1]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = sorted({name.rpartition(".")[2] for name in layers})
            raise ValueError(f"--lora_target_modules {target} matches no layer. Choose from: {', '.join(known)}.")
