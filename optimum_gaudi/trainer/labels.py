"""Which losses are known to be means over labels. Any other is taken for a mean over rows, as stock takes it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel, Seq2SeqTrainer, Trainer
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ..batching.buckets import IGNORED
from ..batching.known import foreign_origin
from ..forwards import Forward, intercept_forward
from ..internals.pretrained import assigned_loss_function, temporary_loss_function
from ..structure import outermost_pretrained


def own_labels(model: nn.Module, batch: object) -> torch.Tensor:
    """Their number on this rank. A causal language model predicts all but the first of a row."""
    if not isinstance(batch, Mapping) or not torch.is_tensor(labels := batch.get("shift_labels", batch.get("labels"))):
        return torch.tensor(0)
    causal = any(
        isinstance(m, GenerationMixin) and not m.config.is_encoder_decoder for m in outermost_pretrained(model)
    )
    return (labels[..., 1:] if causal and labels.ndim > 1 and "shift_labels" not in batch else labels).ne(IGNORED).sum()


def is_stock_loss(trainer: Trainer) -> bool:
    """Whether only transformers' code makes the model's loss, or the smoothed one in its place."""
    if trainer.label_smoother is not None:
        return not foreign_origin(trainer.label_smoother)
    model = cast(nn.Module, trainer.model)
    outermost = next((m for m in model.modules() if isinstance(m, PreTrainedModel) or foreign_origin(m.forward)), model)
    return isinstance(outermost, PreTrainedModel) and not (
        foreign_origin(outermost.forward) or foreign_origin(assigned_loss_function(outermost))
    )


def predicts_label_mean(trainer: Trainer) -> bool:
    """Of a prediction step that goes round stock's `compute_loss`, as `Seq2SeqTrainer`'s and `SFTTrainer`'s do."""
    if isinstance(trainer, Seq2SeqTrainer):
        return getattr(trainer.args, "predict_with_generate", False) and is_stock_loss(trainer)
    code = [trainer.compute_loss_func, *(vars(kind).get("compute_loss") for kind in type(trainer).__mro__)]
    return {*filter(None, map(foreign_origin, code))} == {"trl.trainer.sft_trainer.SFTTrainer.compute_loss."}


def _loss_in(output: object) -> torch.Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output[0] if isinstance(output, tuple) else output
    return loss if torch.is_tensor(loss) and loss.ndim == 0 else None


@contextmanager
def passing_on(model: nn.Module) -> Iterator[list[bool]]:
    """Notes for each call of a user's model whether its loss is the very mean that transformers' code gave it."""
    means: list[torch.Tensor] = []
    verdicts: list[bool] = []

    def note(function: Forward, /, *positional: object, **keywords: object) -> object:
        output = function(*positional, **keywords)
        if (loss := _loss_in(output)) is not None and keywords.get("num_items_in_batch") is None:
            means.append(loss)
        return output

    def judge(forward: Forward, /, *positional: object, **keywords: object) -> object:
        loss = _loss_in(output := forward(*positional, **keywords))
        # ZeRO-3 hands on another tensor with the same memory.
        verdicts.append(loss is not None and any(loss.untyped_storage() is mean.untyped_storage() for mean in means))
        return output

    with ExitStack() as stack:
        for inner in outermost_pretrained(model):
            function = assigned_loss_function(inner) or LOSS_MAPPING.get(inner.loss_type, ForCausalLMLoss)
            if foreign_origin(function):
                continue
            if foreign_origin(inner.forward):  # a subclass, or a model with its own code
                stack.enter_context(temporary_loss_function(inner, partial(note, function)))  # type: ignore[arg-type]
            else:
                stack.enter_context(intercept_forward(inner, note))
        stack.enter_context(intercept_forward(model, judge))
        yield verdicts
