"""A drop-in Hugging Face Trainer for Intel Gaudi."""

from importlib import import_module
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from . import utils as utils
    from .layouts.wrapping import get_fsdp_training_args
    from .loading.pretrained import from_pretrained
    from .settings.gaudi_config import GaudiConfig
    from .trainer import GaudiSeq2SeqTrainer, GaudiTrainer, GaudiTrainerMixin
    from .training_args import GaudiArgumentsMixin, GaudiSeq2SeqTrainingArguments, GaudiTrainingArguments
else:
    _MODULES = ("settings.gaudi_config", "loading.pretrained", "layouts.wrapping", "training_args", "trainer")

    def __getattr__(name):
        # Loaded on first use: the launcher must not import torch, since that import fixes the HPU's mode.
        if name == "utils":
            return import_module(".utils", __name__)
        for path in _MODULES if name in __all__ else ():
            if hasattr(module := import_module(f".{path}", __name__), name):
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
