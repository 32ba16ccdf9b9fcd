"""From what `gaudi-plan` was asked to a job, with a model that is built from its config alone."""

from argparse import Namespace
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import cast

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ..batching.buckets import Batch
from ..devices.cards import CARDS
from ..internals.pretrained import from_config
from ..messages import did_you_mean, in_one_line, in_units
from ..settings.files import require_count
from ..settings.offline import OfflineArguments
from ..settings.plan import PlanSettings
from ..settings.resolve import device_settings, require_divisors
from ..settings.sizes import read_size
from .advice import MOST_TOKENS, Change
from .plan import Job, Shape, checkpointable
from .twin import twin_of

_ADVISED_RANK = 16


class Request:
    """Raises ValueError for whatever cannot be planned."""

    def __init__(self, options: Namespace, arguments: OfflineArguments) -> None:
        self.options, self.name = options, str(options.model)
        self.card, capacity = _card(options.card)
        _check(options)
        require_divisors(arguments, options.world_size)
        settings = PlanSettings.of(arguments, device_settings(arguments), options.world_size, on_gaudi=True)
        self.config = _config(self.name, options.trust_remote_code)
        structure = self._structure(options.lora_rank, options.lora_target_modules, options.lora_dropout)
        recomputed = checkpointable(structure) if arguments.activation_checkpointing else frozenset()
        if arguments.activation_checkpointing and not recomputed:
            raise ValueError(f"{self.name} does not support activation checkpointing. Drop the option.")
        every = cast(dict[str, int], arguments.activation_checkpointing_kwargs).get("every_n_layers", 1)
        require_count(every, "every_n_layers", 1)
        shape = Shape(arguments.per_device_train_batch_size, options.max_seq_length)
        if shape.rows * shape.length > MOST_TOKENS:
            raise ValueError(
                f"A batch of {shape.rows:,} x {shape.length:,} tokens is more than the {MOST_TOKENS:,} that can be "
                "planned. Lower --per_device_train_batch_size or --max_seq_length."
            )
        recomputed = frozenset(sorted(recomputed)[::every])
        self.job = Job(structure, settings, capacity, shape, recomputed, self._other_inputs(structure, shape))

    def with_lora(self) -> Change | None:
        """For the advice. For some models PEFT has no layers of its own choice, and on experts it has no dropout."""
        everywhere = " --lora_target_modules all-linear"
        for targets, dropout, flag in (
            (None, None, ""),
            (["all-linear"], None, everywhere),
            (["all-linear"], 0.0, f"{everywhere} --lora_dropout 0"),
        ):
            with suppress(ValueError):
                adapted = partial(replace, structure=self._structure(_ADVISED_RANK, targets, dropout))
                caveat = "It trains adapters in place of all weights."
                return Change(f"--lora_rank {_ADVISED_RANK}{flag}", adapted, caveat)
        return None

    def _structure(self, lora_rank: int | None, targets: list[str] | None, dropout: float | None) -> nn.Module:
        options = self.options
        dtype = getattr(torch, options.dtype or ("bfloat16" if lora_rank else "float32"))
        kind = getattr(transformers, (self.config.architectures or ["none"])[0], AutoModelForCausalLM)
        with torch.device("meta"):
            try:
                remote = {} if issubclass(kind, PreTrainedModel) else {"trust_remote_code": options.trust_remote_code}
                model = from_config(kind)(deepcopy(self.config), dtype=dtype, **remote)
            except Exception as error:  # whatever a model's own code raises
                raise ValueError(
                    f"No model can be built from the config of {self.name} ({in_one_line(error)}). Check that file, "
                    "and that its 'architectures' names a class of transformers."
                ) from error
            model.config.use_cache = False  # as the trainer sets it
            return twin_of(self._adapted(model, lora_rank, targets, dropout) if lora_rank else model)

    def _adapted(self, model: PreTrainedModel, rank: int, names: list[str] | None, dropout: float | None) -> nn.Module:
        try:
            import peft
        except ImportError:
            raise ValueError("--lora_rank needs PEFT: pip install 'optimum-gaudi[peft]'") from None
        targets = "all-linear" if names == ["all-linear"] else names
        config = peft.LoraConfig(r=rank, target_modules=targets, lora_dropout=0.05 if dropout is None else dropout)
        try:
            return peft.get_peft_model(model, config)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"LoRA cannot be added to {self.name} ({in_one_line(error)}). Name its layers with "
                "--lora_target_modules, or pass all-linear. Adapters on fused experts need --lora_dropout 0."
            ) from error

    def _other_inputs(self, structure: nn.Module, shape: Shape) -> Batch | None:
        """None for a model that takes text."""
        config, name = self.config, getattr(structure, "main_input_name", "input_ids")
        if name == "input_ids":
            return None
        if name == "pixel_values" and isinstance(side := getattr(config, "image_size", 224), int):
            sizes = [getattr(config, "num_channels", 3), side, side]
        elif name == "input_features" and hasattr(config, "max_source_positions"):
            sizes = [config.num_mel_bins, 2 * config.max_source_positions]
        else:
            raise ValueError(
                f"{self.name} takes {name}, whose size is not in its config. Give the trainer a memory_budget "
                "instead, which plans with your own batches."
            )
        length = min(shape.length, getattr(config, "max_target_positions", shape.length))
        labels = {"labels": torch.ones(shape.rows, length, dtype=torch.long)} if config.is_encoder_decoder else {}
        return {name: torch.zeros(()).expand(shape.rows, *sizes), **labels}


def _card(text: str) -> tuple[str, int]:
    if card := CARDS.get(text.lower()):
        return card.name, card.memory
    if size := read_size(text):
        return f"card of {in_units(size)}", size
    raise ValueError(
        f"--card {text} is no card that is known. Pass {' or '.join(CARDS)}, or a size with its unit, such as 80GiB. "
        f"{did_you_mean(text, CARDS)}".strip()
    )


def _check(options: Namespace) -> None:
    require_count(options.world_size, "--world_size", 1)
    require_count(options.max_seq_length, "--max_seq_length", 2)
    if options.lora_rank is not None:
        require_count(options.lora_rank, "--lora_rank", 1)
    elif options.lora_target_modules or options.lora_dropout is not None:
        raise ValueError("--lora_target_modules and --lora_dropout have no effect without --lora_rank. Pass that too.")
    if not 0 <= (options.lora_dropout or 0) < 1:
        raise ValueError(f"--lora_dropout {options.lora_dropout:g} is not a share. Pass 0 or more, below 1.")


def _config(name: str, trust_remote_code: bool) -> PreTrainedConfig:
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # from the Hub, the disk or a config's own checks
        raise ValueError(
            f"The config of '{name}' cannot be read ({in_one_line(error)}). Pass a folder with a config.json, or the "
            "name of a model on the Hub. One with its own code needs --trust_remote_code."
        ) from error
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"'{name}' is quantized, and its config does not tell the sizes of its weights. Plan the model that it was "
            "made from, or give the trainer a memory_budget, which plans with the model as it was loaded."
        )
    return config
