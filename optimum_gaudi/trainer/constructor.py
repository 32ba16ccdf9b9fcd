"""The trainers' constructor: its signature, and optimum-habana's ways of calling it."""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import DataCollator, EvalPrediction, Trainer, TrainerCallback, TrainingArguments

from ..messages import warn_rank_zero
from ..settings.gaudi_config import GaudiConfig

ConfigSource = GaudiConfig | dict[str, object] | str | os.PathLike[str] | None
F = TypeVar("F")


def declared_constructor(
    self: object,
    model: nn.Module | None = None,
    args: TrainingArguments | None = None,
    data_collator: DataCollator | None = None,
    train_dataset: object = None,
    eval_dataset: object = None,
    processing_class: object = None,
    model_init: Callable[..., nn.Module] | None = None,
    compute_loss_func: Callable[..., torch.Tensor] | None = None,
    compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
    callbacks: list[TrainerCallback] | None = None,
    optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
    optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, Any]] | None = None,
    preprocess_logits_for_metrics: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    *,
    gaudi_config: ConfigSource = None,
    tokenizer: object = None,
) -> None:
    """The signature that editors and type checkers see."""


def shown_as(declared: F, stock: type[Trainer]) -> Callable[[Callable[..., None]], F]:
    """Give a constructor that passes on whatever it gets a real signature, for editors and for `help`.

    Declaring the parameters on the constructor itself would refuse optimum-habana's order.
    """

    def decorate(constructor: Callable[..., None]) -> F:
        ours = inspect.signature(declared_constructor).parameters.values()
        parameters = [
            *inspect.signature(stock.__init__).parameters.values(),
            *(p for p in ours if p.kind is p.KEYWORD_ONLY),
        ]
        vars(constructor)["__signature__"] = inspect.Signature(parameters)
        return cast(F, constructor)

    return decorate


def classes_below(trainer: object, mixin: type) -> tuple[type, ...]:
    order = type(trainer).__mro__
    return order[order.index(mixin) + 1 :]


def take_gaudi_config(
    below: tuple[type, ...], positional: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Any, tuple[Any, ...]]:
    """The Gaudi config, and the positional arguments for the classes `below` the mixin. What they declare is theirs.

    Old keywords are translated in place.
    """
    signatures = [inspect.signature(vars(kind)["__init__"]) for kind in below if "__init__" in vars(kind)]
    theirs = any("tokenizer" in signature.parameters for signature in signatures)
    if not theirs and (old := keywords.pop("tokenizer", None)) is not None:
        if keywords.get("processing_class") not in (None, old):
            raise ValueError("tokenizer is the old name of processing_class, and both were given. Keep one.")
        keywords["processing_class"] = old
    if len(positional) > 1:
        second = positional[1]
        args_come_later = "args" in keywords or any(isinstance(value, TrainingArguments) for value in positional[2:3])
        old_order = isinstance(second, str | os.PathLike) or (args_come_later and isinstance(second, dict | None))
        if isinstance(second, GaudiConfig) or (old_order and _takes_args_second(signatures)):
            return second, (positional[0], *positional[2:])
    return keywords.pop("gaudi_config", None), positional


def _takes_args_second(signatures: list[inspect.Signature]) -> bool:
    """Asks the first constructor that does not just pass its positional arguments on."""
    for signature in signatures:
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
        if names and names != ["model"]:
            return names[1:2] == ["args"]
    return False


def resolve_gaudi_config(given: ConfigSource, name: str | None) -> GaudiConfig | None:
    """`given` is the constructor's, and `name` is the arguments' `gaudi_config_name`."""
    if given is not None and name:
        warn_rank_zero(f"gaudi_config_name={name} has no effect: the trainer was given a gaudi_config.")
    source = name if given is None else given
    if isinstance(source, dict):
        return GaudiConfig(**source)
    if isinstance(source, str | os.PathLike):
        return GaudiConfig.from_pretrained(source)
    if not isinstance(source, GaudiConfig | None):
        raise TypeError(
            f"gaudi_config is a {type(source).__name__}, which holds no Gaudi settings. Pass a GaudiConfig, a dict, a "
            "path or a Hub name, or leave it out."
        )
    return source
