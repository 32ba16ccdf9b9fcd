"""The trainers. They run stock Trainer's own loop, and `mixin.py` holds every method that they override."""

from typing import Any

from transformers import Seq2SeqTrainer, Trainer

from .constructor import declared_constructor, shown_as
from .mixin import GaudiTrainerMixin

__all__ = ["GaudiSeq2SeqTrainer", "GaudiTrainer", "GaudiTrainerMixin"]


class GaudiTrainer(GaudiTrainerMixin, Trainer):
    """`transformers.Trainer` for Intel Gaudi, with FP8 and sharding for any model.

    It takes `Trainer`'s arguments, and `GaudiTrainingArguments` as `args` to turn its features on. optimum-habana's
    order, with the Gaudi config second, works too. The model is transformed at the first train, evaluate or predict.

    Args:
        gaudi_config: A `GaudiConfig`, its settings as a dict, or a path or Hub name. It is optional.
        tokenizer: The old name of `processing_class`.
    """

    @shown_as(declared_constructor, Trainer)
    def __init__(self, *positional: Any, **keywords: Any) -> None:
        super().__init__(*positional, **keywords)


class GaudiSeq2SeqTrainer(GaudiTrainerMixin, Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` for Intel Gaudi. It adds to it what `GaudiTrainer` adds to `Trainer`."""

    @shown_as(declared_constructor, Seq2SeqTrainer)
    def __init__(self, *positional: Any, **keywords: Any) -> None:
        super().__init__(*positional, **keywords)
