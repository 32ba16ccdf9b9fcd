"""The models that TRL's constructors load and place themselves: one given by name, and the automatic reference."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import transformers
from accelerate import Accelerator
from torch import nn
from transformers import AutoConfig, PreTrainedModel

from ...loading.pretrained import Dtype, from_pretrained
from ...overrides import override
from ..second_models import hand_over

if TYPE_CHECKING:
    from ..mixin import GaudiTrainerMixin


@dataclass
class _ReadOnRankZero:
    """Stands in for a model class, of which TRL calls only this method."""

    kind: type

    def from_pretrained(self, name: str, **options: object) -> PreTrainedModel:
        dtype = cast(Dtype, options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto")
        return from_pretrained(self.kind, name, dtype=dtype, **options)


def _create_model(
    stock: Callable[..., PreTrainedModel], name: str, architecture: type | None = None, **options: object
) -> PreTrainedModel:
    if architecture is None:
        hub = {key: options[key] for key in ("revision", "trust_remote_code") if key in options}
        architecture = getattr(transformers, AutoConfig.from_pretrained(name, **hub).architectures[0], None)
    if isinstance(architecture, type):  # otherwise TRL picks a class for the model's own code, and every rank reads
        return stock(name, _ReadOnRankZero(architecture), **{"device_map": None} | options)
    # TRL's "auto" would spread one model over all the cards, of which a process can have only one.
    return stock(name, architecture, **{"device_map": None} | options)


def _prepare_deepspeed(
    trainer: "GaudiTrainerMixin", stock: Callable[..., nn.Module], model: nn.Module, accelerator: Accelerator
) -> nn.Module:
    """Stock's would put the whole model on the device first."""
    if not (layout := trainer._gaudi.layout).shards_weights:
        return stock(model, accelerator)
    return model.eval() if model is trainer.model else hand_over(model.eval(), layout)


@contextmanager
def loading_our_way(trainer: "GaudiTrainerMixin") -> Iterator[None]:
    """TRL has no override point for these, so its trainers' modules find other values under those names meanwhile."""
    swaps: dict[str, Callable[..., object]] = {
        "create_model_from_path": lambda stock: partial(_create_model, stock),
        "prepare_deepspeed": lambda stock: partial(_prepare_deepspeed, trainer, stock),
        "AutoModelForSequenceClassification": _ReadOnRankZero,
    }
    with ExitStack() as stack:
        for module in {sys.modules[k.__module__] for k in type(trainer).__mro__ if k.__module__.startswith("trl.")}:
            for name in swaps.keys() & vars(module).keys():
                stack.enter_context(override(module, name, swaps[name](vars(module)[name])))
        yield
