"""Put PEFT adapters on a model."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

import peft
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.hf_argparser import HfArg

from .arguments import logger

LORA_FLAGS = ("lora_alpha", "lora_dropout", "lora_target_modules")
# The beginnings of the flags that each kind of adapter reads.
FLAGS = {
    "lora": ("lora_rank", *LORA_FLAGS),
    "adalora": ("adalora_", *LORA_FLAGS),
    "ia3": ("ia3_", "feedforward_modules"),
    "llama-adapter": ("adapter_",),
    "vera": ("vera_",),
    "ln_tuning": ("ln_",),
}


def layer_names(help: str) -> Any:
    return field(default=None, metadata={"help": f"{help}. Default: PEFT's choice."})


@dataclass
class LoraArguments:
    lora_rank: int = HfArg(default=8, help="The rank of each adapter.")
    lora_alpha: float = HfArg(default=16, help="An adapter's output is scaled by alpha / rank.")
    lora_dropout: float = HfArg(
        default=0.05,
        help="Dropout on an adapter's input. Above 0, padding is skipped only with --skip_padding True or with "
        "shape buckets, because the random masks then differ from stock Trainer's.",
    )

    def __post_init__(self) -> None:
        if self.lora_rank < 1:
            raise SystemExit(f"--lora_rank {self.lora_rank} is too small. Pass 1 or more.")
        if not 0 <= self.lora_dropout < 1:
            raise SystemExit(f"--lora_dropout {self.lora_dropout:g} is not a share. Pass 0 or more, below 1.")


@dataclass
class AdapterArguments(LoraArguments):
    peft_type: str = HfArg(default="lora", help="The kind of adapter.", metadata={"choices": list(FLAGS)})
    lora_target_modules: list[str] | None = layer_names("Names of the layers to adapt, or all-linear")
    adalora_init_r: int = HfArg(default=12, help="The rank with which each AdaLoRA adapter starts.")
    adalora_target_r: int = HfArg(default=4, help="The average rank that is left at the end.")
    adalora_tinit: int | None = HfArg(default=None, help="Steps before pruning starts. Default: a tenth of the run.")
    adalora_tfinal: int | None = HfArg(default=None, help="Steps after pruning ends. Default: a fifth of the run.")
    adalora_delta_t: int = HfArg(default=10, help="Steps between two prunings.")
    adalora_orth_reg_weight: float = HfArg(default=0.5, help="The weight of the penalty that AdaLoRA adds to the loss.")
    ia3_target_modules: list[str] | None = layer_names("Names of the layers that IA3 scales, or all-linear")
    feedforward_modules: list[str] | None = layer_names("Those of them whose input is scaled, not their output")
    adapter_layers: int | None = HfArg(default=None, help="Top blocks that get a llama-adapter. Default: up to 30.")
    adapter_len: int = HfArg(default=10, help="Prompt tokens of a llama-adapter in each block.")
    vera_rank: int = HfArg(default=256, help="The rank of VeRA's shared random matrices.")
    vera_target_modules: list[str] | None = layer_names("Names of the layers that VeRA adapts, or all-linear")
    ln_target_modules: list[str] | None = layer_names("Names of the normalisation layers that ln_tuning trains")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.peft_type not in FLAGS:
            raise SystemExit(f"--peft_type {self.peft_type} is unknown. Choose from: {', '.join(FLAGS)}.")
        if not 0 < self.adalora_target_r < self.adalora_init_r:
            raise SystemExit(
                f"--adalora_target_r {self.adalora_target_r} leaves nothing to prune or nothing to keep. "
                f"Pass 1 or more, below --adalora_init_r {self.adalora_init_r}."
            )
        for flag in ("adalora_delta_t", "adalora_tfinal", "adapter_layers", "adapter_len"):
            if (value := getattr(self, flag)) is not None and value < 1:
                raise SystemExit(f"--{flag} {value} is too small. Pass 1 or more.")


def add_adapters(model: PreTrainedModel, adapter: AdapterArguments, task_type: str) -> peft.PeftModel:
    for flag in fields(adapter):
        read = flag.name.startswith(("peft_type", *FLAGS[adapter.peft_type]))
        if not read and getattr(adapter, flag.name) != flag.default:
            logger.warning("--%s has no effect with --peft_type %s.", flag.name, adapter.peft_type)
    config = adapter_config(model, adapter)
    config.task_type = task_type
    adapted = peft.get_peft_model(model, config)
    trainable, total = adapted.get_nb_trainable_parameters()
    logger.info("%s trains %s of %s parameters.", adapter.peft_type, f"{trainable:,}", f"{total:,}")
    return adapted


def adapter_config(model: PreTrainedModel, adapter: AdapterArguments) -> peft.PeftConfig:
    def targets(flag: str, dimensions: int = 2) -> list[str] | str | None:
        return checked_targets(model, flag, getattr(adapter, flag), dimensions)

    lora = {"lora_alpha": adapter.lora_alpha, "lora_dropout": adapter.lora_dropout}
    match adapter.peft_type:
        case "lora":
            return peft.LoraConfig(r=adapter.lora_rank, target_modules=targets("lora_target_modules"), **lora)
        case "adalora":
            return peft.AdaLoraConfig(
                init_r=adapter.adalora_init_r,
                target_r=adapter.adalora_target_r,
                deltaT=adapter.adalora_delta_t,
                orth_reg_weight=adapter.adalora_orth_reg_weight,
                total_step=1,  # `RankSchedule` sets it once the trainer has counted the steps
                target_modules=targets("lora_target_modules"),
                **lora,
            )
        case "ia3":
            return peft.IA3Config(
                target_modules=targets("ia3_target_modules"), feedforward_modules=targets("feedforward_modules")
            )
        case "llama-adapter":
            blocks = adapter.adapter_layers or min(30, model.config.get_text_config().num_hidden_layers)
            return peft.AdaptionPromptConfig(adapter_layers=blocks, adapter_len=adapter.adapter_len)
        case "vera":
            return peft.VeraConfig(r=adapter.vera_rank, target_modules=targets("vera_target_modules"))
        case _:
            return peft.LNTuningConfig(target_modules=targets("ln_target_modules", dimensions=1))


def checked_targets(
    model: PreTrainedModel, flag: str, targets: list[str] | None, dimensions: int
) -> list[str] | str | None:
    """PEFT passes over a mistyped name as long as another one matches."""
    if targets == ["all-linear"] and dimensions > 1:
        return "all-linear"
    weights = {name: getattr(getattr(module, "weight", 0), "ndim", 0) for name, module in model.named_modules()}
    layers = [name for name, ndim in weights.items() if min(ndim, 2) == dimensions]
    for target in targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = sorted({name.rpartition(".")[2] for name in layers})
            raise SystemExit(f"--{flag} {target} matches no layer. Choose from: {', '.join(known)}.")
    return targets


def adapter_callbacks(adapter: AdapterArguments, args: TrainingArguments) -> list[TrainerCallback]:
    """What the trainer needs for this kind of adapter. Call it before the model loads: it may refuse the flags."""
    if adapter.peft_type != "adalora" or not args.do_train:
        return []
    sharded = "PEFT ranks whole matrices, not shards"
    obstacles = {
        "fsdp": sharded,
        "deepspeed": sharded,
        "resume_from_checkpoint": "PEFT does not save the ranks' scores",
    }
    for flag, reason in obstacles.items():
        if (value := getattr(args, flag)) and str(value).lower() != "false":
            raise SystemExit(f"--peft_type adalora cannot be used with --{flag}: {reason}. Drop it, or use lora.")
    if "GAUDI_SPAWN_RESTART" in os.environ:
        reason = obstacles["resume_from_checkpoint"]
        raise SystemExit(f"--peft_type adalora cannot be used with --max_restarts: {reason}. Drop it, or use lora.")
    return [RankSchedule(adapter)]


class RankSchedule(TrainerCallback):
    """Prunes AdaLoRA's ranks, which PEFT leaves to the training loop. A pruned rank is saved as zeros."""

    def __init__(self, adapter: AdapterArguments) -> None:
        self.adapter = adapter
        self.kept_ranks: dict[str, list[bool]] | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        config, steps = parts["model"].active_peft_config, state.max_steps
        config.total_step = steps
        config.tinit = steps // 10 if self.adapter.adalora_tinit is None else self.adapter.adalora_tinit
        config.tfinal = self.adapter.adalora_tfinal or max(1, steps // 5)
        if config.tinit + config.tfinal >= steps:
            raise SystemExit(
                f"--adalora_tinit {config.tinit} and --adalora_tfinal {config.tfinal} leave none of the run's "
                f"{steps} steps for pruning. Lower them, or train for longer."
            )

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        config = parts["model"].active_peft_config
        config.rank_pattern = self.kept_ranks
        # The gradients are still there, and the ranks' importance is computed from them.
        parts["model"].base_model.update_and_allocate(state.global_step)
        # With the pattern in its config, PEFT would save matrices of other shapes than the model's.
        self.kept_ranks, config.rank_pattern = config.rank_pattern, None
