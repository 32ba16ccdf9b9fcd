"""A drop-in Hugging Face Trainer for Intel Gaudi."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .compat.gaudi_config import GaudiConfig
    from .sharding.options import get_fsdp_training_args
    from .sharding.pretrained import from_pretrained
    from .trainer import GaudiSeq2SeqTrainer, GaudiTrainer, GaudiTrainerMixin
    from .training_args import GaudiArgumentsMixin, GaudiSeq2SeqTrainingArguments, GaudiTrainingArguments

__version__ = "0.1.0"

__all__ = [
    "GaudiArgumentsMixin",
    "GaudiConfig",
    "GaudiSeq2SeqTrainer",
    "GaudiSeq2SeqTrainingArguments",
    "GaudiTrainer",
    "GaudiTrainerMixin",
    "GaudiTrainingArguments",
    "from_pretrained",
    "get_fsdp_training_args",
]

# Loaded on first use: the launcher must not import torch, which fixes the HPU's mode.
_HOMES = {
    "GaudiArgumentsMixin": "training_args",
    "GaudiConfig": "compat.gaudi_config",
    "GaudiSeq2SeqTrainer": "trainer",
    "GaudiSeq2SeqTrainingArguments": "training_args",
    "GaudiTrainer": "trainer",
    "GaudiTrainerMixin": "trainer",
    "GaudiTrainingArguments": "training_args",
    "from_pretrained": "sharding.pretrained",
    "get_fsdp_training_args": "sharding.options",
}


def __getattr__(name: str) -> Any:
    if name == "utils":
        return import_module(f"{__name__}.utils")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
