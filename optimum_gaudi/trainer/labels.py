"""Which losses are known to be means over labels. Any other is taken for a mean over rows, as stock takes it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel, Trainer
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ..batching.buckets import IGNORED
from ..batching.known import foreign_origin
from ..forwards import intercept_forward
from ..internals import assigned_loss_function, temporary_loss_function
from ..structure import outermost_pretrained
from .upstream import around_step


def own_labels(model: nn.Module, batch: object) -> torch.Tensor:
    """Their number on this rank. A causal language model predicts all but the first of a row."""
    if not isinstance(batch, Mapping) or not torch.is_tensor(labels := batch.get("shift_labels", batch.get("labels"))):
        return torch.tensor(0)
    causal = any(
        isinstance(m, GenerationMixin) and not m.config.is_encoder_decoder for m in outermost_pretrained(model)
    )
    return (labels[..., 1:] if causal and labels.ndim > 1 and "shift_labels" not in batch else labels).ne(IGNORED).sum()


def is_stock_loss(trainer: Trainer) -> bool:
    """Whether only transformers' code makes the loss that stock's `compute_loss` returns."""
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return trainer.compute_loss_func is None and not foreign_origin(trainer.label_smoother)
    model = cast(nn.Module, trainer.model)
    outermost = next((m for m in model.modules() if isinstance(m, PreTrainedModel) or foreign_origin(m.forward)), model)
    return isinstance(outermost, PreTrainedModel) and not (
        foreign_origin(outermost.forward) or foreign_origin(assigned_loss_function(outermost))
    )


def is_trl_loss(trainer: Trainer) -> bool:
    """Whether only `SFTTrainer`'s code makes an evaluation's loss. It takes the mean over the labels itself."""
    code = [vars(kind).get(name) for kind in type(trainer).__mro__ for name in ("compute_loss", "prediction_step")]
    origins = [*filter(None, map(foreign_origin, [*code, trainer.compute_loss_func]))]
    return bool(origins) and all(origin.startswith("trl.trainer.sft_trainer.") for origin in origins)


@contextmanager
def noting_means(trainer: Trainer, needed: bool) -> Iterator[list[torch.Tensor]]:
    """Gives the latest mean that transformers' code has returned, by which to tell that other code passes it on."""
    latest: list[torch.Tensor] = []

    def note(function: Callable[..., object], /, *positional: object, **keywords: object) -> object:
        output = loss = function(*positional, **keywords)
        if isinstance(output, Mapping | tuple):
            loss = output.get("loss") if isinstance(output, Mapping) else output[0]
        if torch.is_tensor(loss) and loss.ndim == 0 and keywords.get("num_items_in_batch") is None:
            latest[:] = [loss.detach().clone()]
        return output

    with ExitStack() as stack:
        if needed and trainer.label_smoother is not None and not foreign_origin(trainer.label_smoother):
            stack.enter_context(around_step(trainer, "label_smoother", note))
        for inner in outermost_pretrained(cast(nn.Module, trainer.model)) if needed else ():
            function = assigned_loss_function(inner) or LOSS_MAPPING.get(inner.loss_type, ForCausalLMLoss)
            if foreign_origin(function):
                continue
            if foreign_origin(inner.forward):  # a subclass, or a model with its own code
                stack.enter_context(temporary_loss_function(inner, partial(note, function)))  # type: ignore[arg-type]
            else:
                stack.enter_context(intercept_forward(inner, note))
        yield latest
